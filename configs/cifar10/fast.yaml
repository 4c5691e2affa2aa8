# SimCLR with Muon on a shallow ResNet: the most accuracy for a CPU's minutes. Our own settings.
model:
  class_path: recipes.methods.SimCLR
  init_args:
    # The usual stem, then two basic blocks that are narrow inside. On a CPU, large feature maps
    # cost more than they give; in so short a run, so does a third block.
    backbone: timm/resnet18
    backbone_args:
      layers: [1, 1, 0, 0]
      channels: [64, 256, 256, 256]
      block_reduce_first: 2
      act_layer: gelu
      global_pool: max
      zero_init_last: false
    channels_last: true
    hidden_dim: 256
    output_dim: 128
    temperature: 0.13
    probe: false
    image_size: 32
    optimization:
      optimizer:
        class_path: toolkit.optim.Muon
        init_args: {lr: 0.01, weight_decay: 0.1, momentum: 0.9}
      schedule:
        class_path: toolkit.WarmupLinear
        init_args: {warmup_epochs: 0.3}
data:
  root: cifar10
  image_size: 32
  global_batch_size: 128
  views:
    - {copies: 2, size: 24, crop_scale: [0.25, 1.0], jitter: [0.4, 0.4, 0.2, 0.05], grey: 0.1}
trainer:
  max_epochs: 10
  check_val_every_n_epoch: 10
