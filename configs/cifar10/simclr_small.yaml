# SimCLR on a small ResNet: five to ten minutes on two CPU cores. Our own settings.
model:
  class_path: recipes.methods.SimCLR
  init_args:
    backbone: resnet_mini
    backbone_args: {zero_init_last: false}
    channels_last: true
    hidden_dim: 512
    output_dim: 128
    temperature: 0.17
    image_size: 32
    optimization:
      optimizer:
        class_path: toolkit.optim.LARS
        init_args: {lr: 4.0, weight_decay: 1.0e-4, trust_coefficient: 0.003}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 0.3}
      lr_scaling: linear
data:
  root: cifar10
  image_size: 32
  batch_size: 128
  views:
    # A typical crop holds about 24 x 24 pixels, so enlarging it would only cost time.
    - {copies: 2, size: 24, crop_scale: [0.25, 1.0], jitter: [0.4, 0.4, 0.2, 0.05], grey: 0.1}
trainer:
  max_epochs: 9
  check_val_every_n_epoch: 9
