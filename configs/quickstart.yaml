# SimCLR on 8,000 packaged Fashion-MNIST images: a minute on a CPU, no download. Our own settings.
model:
  class_path: recipes.methods.SimCLR
  init_args:
    backbone: resnet_micro
    channels_last: true
    hidden_dim: 256
    output_dim: 128
    temperature: 0.13
    image_size: 24
    optimization:
      optimizer:
        class_path: toolkit.optim.Muon
        init_args: {lr: 0.02, weight_decay: 0.02, momentum: 0.85, steps: 3}
      schedule:
        class_path: toolkit.WarmupLinear
        init_args: {warmup_epochs: 0.3}
      lr_scaling: sqrt
data:
  root: fashion-mnist-10k
  image_size: 24
  batch_size: 128
  views:
    - {copies: 2, crop_scale: [0.3, 1.0], jitter: [0.8, 0.8, 0.8, 0.0]}
trainer:
  devices: 1
  max_epochs: 7
  check_val_every_n_epoch: 7
