# layerwise format 3
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: 4
  min_steps: null
  max_time: null
  limit_train_batches: 3
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 4
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: true
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: recipes.methods.SimCLR
  init_args:
    hidden_dim: 8
    output_dim: 4
    temperature: 0.3
    batch_norm: true
    optimization:
      optimizer:
        class_path: toolkit.optim.LARS
        init_args:
          lr: 4.0
          weight_decay: 0.0001
          momentum: 0.9
          trust_coefficient: 0.004
          variant: moco
          nesterov: false
          clip: false
          eps: 1.0e-08
          exclude_bias_n_norm: true
          kahan: true
          backend: auto
      schedule:
        class_path: toolkit.WarmupCosine
        init_args:
          warmup_steps: null
          warmup_epochs: 1.0
          start: 0.0
          peak: 1.0
          end: 0.0
      lr_scaling: linear
      rules: []
      exclude_bias_and_norm: true
      wrapper: null
      weight_decay_schedule: null
      reference_batch_size: 256
      batch_size: null
      total_steps: null
      parameters: null
      interval: step
      monitor: null
      saved_order: null
    backbone: resnet_mini
    small_stem: false
    patch_size: null
    backbone_args:
      channels:
      - 16
      - 16
      - 16
      - 16
    pretrained: false
    probe: true
    channels_last: true
    compile: false
    probe_lr: null
    clip_per_tensor: false
    micro_batch_size: null
    freeze_batch_norm: null
    solve_classifier: null
    layer_decay: null
    balanced: false
data:
  root: fashion-mnist-10k
  val_root: null
  image_size: 24
  views:
  - size: null
    crop_scale:
    - 0.5
    - 1.0
    flip: 0.0
    jitter:
    - 0.8
    - 0.8
    - 0.8
    - 0.0
    jitter_probability: 0.8
    grey: 0.2
    blur: 0.0
    solarize: 0.0
    copies: 2
    interpolation: bilinear
    vertical_flip: 0.0
    quarter_turns: 0.0
    rotation: 0.0
  batch_size: 128
  num_workers: null
  storage: auto
  labelled: null
  holdout: 0.1
  eval_crop: null
  bank_size: 64
  max_bad_share: 0.1
  download_dir: data
  global_batch_size: null
  labels: null
  image_column: null
  label_column: null
  channels: null
  intensity: null
  mean: null
  std: null
  cache_dir: null
  cache_gb: 50.0
  shrink_batch: true
  split_column: null
  negative_labels: null
  group_column: null
  near_copies: true
  crop_mode: null
ckpt_path: null
run_dir: null
tensorboard: false
pixel_baseline: true
noise_scale: true
knn:
  k: 20
  temperature: 0.07
trust_ratios:
  every_n_steps: 20
guard:
  action: stop
  max_skips: 10
checkpoint:
  every_n_steps: null
  every_n_minutes: 30.0
