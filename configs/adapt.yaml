# Adapt --model.pretrained MODEL to unlabelled images: give --data.root DIR. Our own settings.
model:
  class_path: recipes.methods.SimCLR
  init_args:
    pretrained: timm/resnet18.a1_in1k
    channels_last: true
    hidden_dim: 512
    output_dim: 128
    probe: false
    # New statistics alone would undo much of what the weights know.
    freeze_batch_norm: true
    layer_decay: 0.85
    optimization:
      optimizer:
        class_path: torch.optim.AdamW
        init_args: {lr: 4.0e-4, weight_decay: 0.0}
      schedule:
        class_path: toolkit.WarmupCosine
        init_args: {warmup_epochs: 0.5}
      rules:
        # The head is random, and its gradients would harm the backbone: so it learns first.
        - match: projector.*
          lr_scale: 10
          schedule: {class_path: toolkit.WarmupCosine, init_args: {warmup_epochs: 0}}
data:
  root: photos
  global_batch_size: 128
  views:
    - {copies: 2, crop_scale: [0.4, 1.0], jitter: [0.4, 0.4, 0.2, 0.05], grey: 0.1}
trainer:
  max_epochs: 5
# Chosen on DINOv2-small, which gains little with the settings above.
if_transformer:
  model:
    temperature: 0.1
    optimization:
      optimizer:
        class_path: toolkit.optim.Muon
        init_args: {lr: 5.0e-4, momentum: 0.9}
  data:
    views: {crop_scale: [0.6, 1.0], interpolation: bicubic}
