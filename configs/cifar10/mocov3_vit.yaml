# MoCo v3, ViT-S/4. Follows MoCo v3's ViT settings, with LaProp in place of AdamW.
# Departures:
# - LaProp, to show it on a transformer. --model.optimization.optimizer AdamW gives the source's.
# - Patches of 4, no blur and a batch of 256, not 4,096: the source's are for ImageNet.
# - bf16-mixed, not 16-mixed, on a GPU that has it: it needs no loss scaling.
model:
  class_path: recipes.methods.MoCoV3
  init_args:
    backbone: vit_small_patch16_224
    patch_size: 4
    backbone_args: {num_heads: 12}
    stable_vit: true
    projector_layers: 3
    temperature: 0.2
    image_size: 32
    optimization:
      optimizer:
        class_path: toolkit.optim.LaProp
        init_args: {lr: 1.5e-4, weight_decay: 0.1}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 40}
      lr_scaling: linear
      exclude_bias_and_norm: false
data:
  root: cifar10
  image_size: 32
  global_batch_size: 256
  views:
    - {solarize: 0.0}
    - {solarize: 0.2}
trainer:
  max_epochs: 300
  check_val_every_n_epoch: 10
