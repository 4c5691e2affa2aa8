# VICReg, ResNet-18. Follows solo-learn's CIFAR-10 settings.
model:
  class_path: VICReg
  init_args:
    backbone: resnet18
    small_stem: true
    channels_last: true
    hidden_dim: 2048
    output_dim: 2048
    weights: [25.0, 25.0, 1.0]
    optimization:
      optimizer:
        class_path: LARS
        init_args: {variant: larc, clip: true, trust_coefficient: 0.02, lr: 0.3, weight_decay: 1.0e-4}
      schedule:
        class_path: WarmupCosine
        init_args: {warmup_epochs: 10}
      lr_scaling: linear
data:
  root: cifar10
  image_size: 32
  batch_size: 256
  views:
    - {copies: 2, crop_scale: [0.2, 1.0], solarize: 0.1}
trainer:
  max_epochs: 1000
  check_val_every_n_epoch: 10
