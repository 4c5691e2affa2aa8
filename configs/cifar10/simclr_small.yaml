# SimCLR on a small ResNet: about ten minutes on two CPU cores. Our own settings.
model:
  class_path: SimCLR
  init_args:
    backbone: resnet_mini
    channels_last: true
    hidden_dim: 256
    output_dim: 64
    temperature: 0.2
    optimization:
      optimizer:
        class_path: LARS
        init_args: {lr: 0.4, weight_decay: 1.0e-4, trust_coefficient: 0.02}
      schedule:
        class_path: WarmupCosine
        init_args: {warmup_epochs: 0.3}
      lr_scaling: linear
data:
  root: cifar10
  image_size: 32
  batch_size: 256
  views:
    - {copies: 2, crop_scale: [0.2, 1.0]}
trainer:
  max_epochs: 7
  check_val_every_n_epoch: 7
