# A ResNet-18 learns DINOv2's features of your images: give --data.root DIR. Our own settings.
model:
  class_path: recipes.methods.Distillation
  init_args:
    teacher: facebook/dinov2-small
    backbone: resnet18
    channels_last: true
    probe: false
    image_size: 160
    optimization:
      optimizer:
        class_path: toolkit.optim.Muon
        init_args: {lr: 0.01, weight_decay: 0.1, momentum: 0.9}
      schedule:
        class_path: toolkit.WarmupLinear
        init_args: {warmup_epochs: 0.5}
data:
  root: photos
  image_size: 160
  global_batch_size: 128
  eval_crop: 0.875
  views:
    # Mild, since the targets are the teacher's features of the whole image.
    - {crop_scale: [0.5, 1.0], jitter: [0.2, 0.2, 0.1, 0.0], jitter_probability: 0.5, grey: 0.0}
trainer:
  max_epochs: 30
  check_val_every_n_epoch: 10
