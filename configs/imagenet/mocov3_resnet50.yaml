# MoCo v3, ResNet-50. Follows MoCo v3's 100-epoch settings (global batch 4,096).
# Departures:
# - bf16-mixed, not 16-mixed, on a GPU that has it: it needs no loss scaling.
# - An online probe and a kNN run beside it. They leave the encoder's training as it is.
# On few GPUs, add --trainer.accumulate_grad_batches N; each loss then has 1/N of the negatives.
model:
  class_path: recipes.methods.MoCoV3
  init_args:
    backbone: resnet50
    backbone_args: {zero_init_residual: true}
    channels_last: true
    temperature: 1.0
    momentum: [0.99, 1.0]
    probe_lr: 0.1
    image_size: 224
    optimization:
      optimizer:
        class_path: toolkit.optim.LARS
        init_args: {lr: 0.6, weight_decay: 1.0e-6, trust_coefficient: 0.001}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 10}
      lr_scaling: linear
data:
  root: data/imagenet
  image_size: 224
  global_batch_size: 4096
  eval_crop: 0.875
  views:
    - {crop_scale: [0.2, 1.0], blur: 1.0}
    - {crop_scale: [0.2, 1.0], blur: 0.1, solarize: 0.2}
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 5
