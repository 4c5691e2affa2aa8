# SimCLR on 8,000 packaged Fashion-MNIST images: minutes on a CPU, no download. Our own settings.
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
        init_args: {lr: 1.2, weight_decay: 1.0e-4, trust_coefficient: 0.02}
      schedule:
        class_path: WarmupCosine
        init_args: {warmup_epochs: 1}
      lr_scaling: linear
data:
  root: fashion-mnist-10k
  image_size: 24
  batch_size: 128
  views:
    - {copies: 2, crop_scale: [0.55, 1.0], jitter: [0.4, 0.4, 0.0, 0.0], grey: 0.0}
trainer:
  devices: 1
  max_epochs: 14
  check_val_every_n_epoch: 4
trust_ratios:
  every_n_steps: 20
pixel_baseline: true
