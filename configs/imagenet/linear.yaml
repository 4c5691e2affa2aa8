# Linear evaluation of --model.pretrained RUN/last.ckpt. Follows MAE's probe (global batch 16,384).
# Departures:
# - Evaluation resizes bilinearly, not bicubically, as it does for every encoder here.
# - bf16-mixed, not 16-mixed, on a GPU that has it: it needs no loss scaling.
# On few GPUs, add --trainer.accumulate_grad_batches N.
model:
  class_path: recipes.methods.LinearEvaluation
  init_args:
    channels_last: true
    image_size: 224
    optimization:
      optimizer:
        class_path: toolkit.optim.LARS
        init_args: {lr: 0.1, weight_decay: 0.0}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 10}
      lr_scaling: linear
data:
  root: data/imagenet
  image_size: 224
  global_batch_size: 16384
  eval_crop: 0.875
  views:
    - {crop_scale: [0.08, 1.0], jitter_probability: 0.0, grey: 0.0, interpolation: bicubic}
trainer:
  max_epochs: 90
  check_val_every_n_epoch: 5
