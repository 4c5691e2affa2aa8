# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: 8
  min_steps: null
  max_time: null
  limit_train_batches: 6
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 10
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
  class_path: recipes.methods.MAE
  init_args:
    mask_ratio: 0.75
    decoder_dim: 16
    decoder_depth: 1
    decoder_heads: 2
    normalise_pixels: true
    optimization:
      optimizer:
        class_path: torch.optim.AdamW
        init_args:
          lr: 0.05
          betas:
          - 0.9
          - 0.999
          eps: 1.0e-08
          weight_decay: 0.05
          amsgrad: false
          maximize: false
          foreach: null
          capturable: false
          differentiable: false
          fused: null
      schedule:
        class_path: toolkit.WarmupCosine
        init_args:
          warmup_steps: null
          warmup_epochs: 0.5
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
    backbone: vit_mini
    small_stem: false
    patch_size: 4
    backbone_args:
      embed_dim: 24
      depth: 1
      drop_rate: 0.0
    pretrained: false
    probe: true
    channels_last: false
    compile: false
data:
  root: fashion-mnist-10k
  val_root: null
  image_size: 16
  views:
  - size: null
    crop_scale:
    - 0.08
    - 1.0
    flip: 0.5
    jitter:
    - 0.4
    - 0.4
    - 0.2
    - 0.1
    jitter_probability: 0.0
    grey: 0.0
    blur: 0.0
    solarize: 0.0
    copies: 1
  batch_size: 16
  num_workers: 0
  storage: auto
  labelled: null
  holdout: 0.1
  eval_crop: 1.0
  bank_size: 64
  max_bad_share: 0.1
  download_dir: data
ckpt_path: null
tensorboard: false
pixel_baseline: false
knn:
  k: 20
  temperature: 0.07
trust_ratios:
  every_n_steps: 50
guard:
  action: stop
  max_skips: 10
checkpoint:
  every_n_steps: null
  every_n_minutes: 30
