# MAE, ViT-S/4. Follows solo-learn's CIFAR-10 settings; the length and pooling are ours.
model:
  class_path: MAE
  init_args:
    backbone: vit_small_patch16_224
    patch_size: 4
    backbone_args: {global_pool: avg, fc_norm: false}
    mask_ratio: 0.75
    decoder_dim: 512
    decoder_depth: 8
    normalise_pixels: true
    optimization:
      optimizer:
        class_path: AdamW
        init_args: {lr: 2.0e-4, weight_decay: 0.05}
      schedule:
        class_path: WarmupCosine
        init_args: {warmup_epochs: 10}
      lr_scaling: linear
data:
  root: cifar10
  image_size: 32
  batch_size: 256
  views:
    - {crop_scale: [0.08, 1.0], jitter_probability: 0.0, grey: 0.0}
trainer:
  max_epochs: 1000
  check_val_every_n_epoch: 10
