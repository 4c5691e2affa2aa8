# Fine-tuning of --model.pretrained RUN/last.ckpt with layer decay. Our own settings.
model:
  class_path: recipes.methods.Supervised
  init_args:
    solve_classifier: true
    layer_decay: 0.75
    label_smoothing: 0.1
    image_size: 32
    optimization:
      optimizer:
        class_path: torch.optim.AdamW
        init_args: {lr: 1.0e-3, weight_decay: 0.05}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 5}
      lr_scaling: linear
data:
  root: cifar10
  image_size: 32
  eval_crop: 1.0
  batch_size: 256
  views:
    - {crop_scale: [0.5, 1.0], jitter_probability: 0.0, grey: 0.0}
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 10
