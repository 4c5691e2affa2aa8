# Barlow Twins, ResNet-18. Follows solo-learn's CIFAR-10 settings.
# Departures:
# - ImageNet's mean and std, not CIFAR's: every encoder and export here takes the same input.
# - The stem pads by 1, not 2: programs that load an export build the stem that way.
# - The online probe starts with BatchNorm, so that one lr suits any scale of features.
# - bf16-mixed, not 16-mixed, on a GPU that has it: it needs no loss scaling.
model:
  class_path: recipes.methods.BarlowTwins
  init_args:
    backbone: resnet18
    small_stem: true
    channels_last: true
    hidden_dim: 2048
    output_dim: 2048
    loss_scale: 0.1
    off_diagonal_weight: 0.0051
    probe_lr: 0.1
    image_size: 32
    optimization:
      optimizer:
        class_path: toolkit.optim.LARS
        init_args: {variant: larc, clip: true, trust_coefficient: 0.02, lr: 0.3, weight_decay: 1.0e-4}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 10}
      lr_scaling: linear
data:
  root: cifar10
  image_size: 32
  global_batch_size: 256
  views:
    - {solarize: 0.0, interpolation: bicubic}
    - {solarize: 0.2, interpolation: bicubic}
trainer:
  max_epochs: 1000
  check_val_every_n_epoch: 10
