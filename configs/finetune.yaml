# Fine-tune --model.pretrained MODEL on a few labels: give --data.root DIR. Our own settings.
model:
  class_path: recipes.methods.Supervised
  init_args:
    pretrained: timm/resnet18.a1_in1k
    channels_last: true
    solve_classifier: true
    freeze_batch_norm: true
    layer_decay: 0.85
    optimization:
      optimizer:
        class_path: torch.optim.AdamW
        init_args: {lr: 1.0e-4, weight_decay: 0.01}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 2}
data:
  root: photos
  global_batch_size: 16
  views:
    - {crop_scale: [0.5, 1.0], jitter: [0.3, 0.3, 0.2, 0.0], grey: 0.0, interpolation: bicubic}
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
# A pretrained ViT forgets more easily.
if_transformer:
  model:
    optimization:
      optimizer:
        init_args: {lr: 2.0e-5}
