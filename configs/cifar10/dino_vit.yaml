# DINO with multi-crop, ViT-S/4. Our own settings, after the DINO paper's, with Adamax.
# Departures from that paper:
# - Adamax and its lr, in place of AdamW, to show it on a transformer.
# - 4,096 prototypes, patches of 4, four larger local crops, no blur and a batch of 256: the
#   paper's are for ImageNet.
model:
  class_path: recipes.methods.DINO
  init_args:
    backbone: vit_small_patch16_224
    patch_size: 4
    momentum: [0.996, 1.0]
    teacher_temperature: [0.04, 0.07]
    temperature_warmup_epochs: 30
    drop_path: 0.1
    clip_per_tensor: true
    image_size: 32
    optimization:
      optimizer:
        class_path: toolkit.optim.Adamax
        init_args: {lr: 1.0e-3, weight_decay: 0.04}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 10}
      lr_scaling: linear
      weight_decay_schedule:
        class_path: toolkit.WarmupCosine
        init_args: {end: 10.0}
data:
  root: cifar10
  image_size: 32
  global_batch_size: 256
  views:
    - {crop_scale: [0.4, 1.0], interpolation: bicubic}
    - {crop_scale: [0.4, 1.0], solarize: 0.2, interpolation: bicubic}
    - {copies: 4, size: 16, crop_scale: [0.1, 0.4], interpolation: bicubic}
trainer:
  max_epochs: 300
  check_val_every_n_epoch: 10
  gradient_clip_val: 3.0
