# SimCLR on your own photos, ResNet-18 at 160 px: give --data.root DIR. Our own settings.
model:
  class_path: recipes.methods.SimCLR
  init_args:
    backbone: resnet18
    channels_last: true
    hidden_dim: 1024
    output_dim: 128
    temperature: 0.2
    image_size: 160
    optimization:
      optimizer:
        class_path: toolkit.optim.LARS
        init_args: {lr: 0.4, weight_decay: 1.0e-4, trust_coefficient: 0.02}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 5}
      lr_scaling: sqrt
data:
  root: photos
  image_size: 160
  batch_size: 64
  eval_crop: 0.875
  views:
    - {copies: 2, crop_scale: [0.2, 1.0], blur: 0.5}
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 10
