# MAE, ViT-S/4. Follows solo-learn's CIFAR-10 settings.
# Departures:
# - ImageNet's mean and std, not CIFAR's: every encoder and export here takes the same input.
# - Features are the mean of the patches, not the class token, which the loss does not train.
# - The online probe starts with BatchNorm, so that one lr suits any scale of features.
# - bf16-mixed, not 16-mixed, on a GPU that has it: it needs no loss scaling.
model:
  class_path: recipes.methods.MAE
  init_args:
    backbone: vit_small_patch16_224
    patch_size: 4
    backbone_args: {num_heads: 12, global_pool: avg, fc_norm: false}
    mask_ratio: 0.75
    decoder_dim: 512
    decoder_depth: 8
    normalise_pixels: true
    image_size: 32
    optimization:
      optimizer:
        class_path: torch.optim.AdamW
        init_args: {lr: 2.0e-4, betas: [0.9, 0.95], weight_decay: 0.05}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 10}
      lr_scaling: linear
      exclude_bias_and_norm: false
data:
  root: cifar10
  image_size: 32
  global_batch_size: 256
  views:
    - {crop_scale: [0.08, 1.0], jitter_probability: 0.0, grey: 0.0, interpolation: bicubic}
trainer:
  max_epochs: 1000
  check_val_every_n_epoch: 10
