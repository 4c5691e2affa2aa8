# The supervised baseline, ResNet-18. Our own settings.
model:
  class_path: recipes.methods.Supervised
  init_args:
    backbone: resnet18
    small_stem: true
    channels_last: true
    image_size: 32
    optimization:
      optimizer:
        class_path: torch.optim.SGD
        init_args: {lr: 0.2, momentum: 0.9, weight_decay: 5.0e-4}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 5}
      lr_scaling: linear
data:
  root: cifar10
  image_size: 32
  batch_size: 256
  views:
    - {crop_scale: [0.5, 1.0], jitter_probability: 0.0, grey: 0.0}
trainer:
  max_epochs: 200
  check_val_every_n_epoch: 10
