# Linear evaluation of --model.pretrained RUN/last.ckpt. Follows MAE's probe, at a smaller batch.
model:
  class_path: LinearEvaluation
  init_args:
    channels_last: true
    optimization:
      optimizer:
        class_path: LARS
        init_args: {lr: 0.1, weight_decay: 0.0}
      schedule:
        class_path: WarmupCosine
        init_args: {warmup_epochs: 10}
      lr_scaling: linear
data:
  root: cifar10
  image_size: 32
  batch_size: 1024
  views:
    - {crop_scale: [0.08, 1.0], jitter_probability: 0.0, grey: 0.0}
trainer:
  max_epochs: 90
  check_val_every_n_epoch: 10
