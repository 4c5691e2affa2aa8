# MoCo v3, ViT-S/16. Follows MoCo v3's 300-epoch settings (global batch 4,096).
# Departures:
# - bf16-mixed, not 16-mixed, on a GPU that has it: it needs no loss scaling.
# - An online probe and a kNN run beside it. They leave the encoder's training as it is.
# On few GPUs, add --trainer.accumulate_grad_batches N; each loss then has 1/N of the negatives.
model:
  class_path: recipes.methods.MoCoV3
  init_args:
    backbone: vit_small_patch16_224
    backbone_args: {num_heads: 12}
    stable_vit: true
    projector_layers: 3
    temperature: 0.2
    momentum: [0.99, 1.0]
    image_size: 224
    optimization:
      optimizer:
        class_path: torch.optim.AdamW
        init_args: {lr: 1.5e-4, weight_decay: 0.1}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 40}
      lr_scaling: linear
      exclude_bias_and_norm: false
data:
  root: data/imagenet
  image_size: 224
  global_batch_size: 4096
  eval_crop: 0.875
  views:
    - {crop_scale: [0.08, 1.0], blur: 1.0}
    - {crop_scale: [0.08, 1.0], blur: 0.1, solarize: 0.2}
trainer:
  max_epochs: 300
  check_val_every_n_epoch: 5
