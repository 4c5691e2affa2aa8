# Linear evaluation of --model.pretrained RUN/last.ckpt. Follows MAE's probe, at a smaller batch.
# Departures:
# - A batch of 1,024: MAE's 16,384 would leave three steps in an epoch.
# - The classifier starts as a logistic regression, so that it learns from few labels too.
# - Evaluation resizes bilinearly, not bicubically, as it does for every encoder here.
model:
  class_path: recipes.methods.LinearEvaluation
  init_args:
    channels_last: true
    solve_classifier: true
    image_size: 32
    optimization:
      optimizer:
        class_path: toolkit.optim.LARS
        init_args: {lr: 0.1, weight_decay: 0.0}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 10}
      lr_scaling: linear
data:
  root: cifar10
  image_size: 32
  eval_crop: 1.0
  global_batch_size: 1024
  views:
    - {crop_scale: [0.08, 1.0], jitter_probability: 0.0, grey: 0.0, interpolation: bicubic}
trainer:
  max_epochs: 90
  check_val_every_n_epoch: 10
