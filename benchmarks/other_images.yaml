# SimCLR with LARS on a small ResNet, for other_images.py, which gives the images.
model:
  class_path: recipes.methods.SimCLR
  init_args:
    backbone: resnet_mini
    channels_last: true
    hidden_dim: 512
    output_dim: 128
    temperature: 0.3
    image_size: 24
    optimization:
      optimizer:
        class_path: toolkit.optim.LARS
        init_args: {lr: 4.0, weight_decay: 1.0e-4, trust_coefficient: 0.004}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 1}
      lr_scaling: linear
data:
  image_size: 24
  batch_size: 128
  views:
    - {copies: 2, crop_scale: [0.5, 1.0], flip: 0.0, jitter: [0.8, 0.8, 0.8, 0.0]}
trainer:
  devices: 1
  max_epochs: 7
  check_val_every_n_epoch: 4
