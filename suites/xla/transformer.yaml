# The transformer's forward and backward, compiled by XLA.
name: xla_transformer
steps: 30
baseline: ../../baselines/xla_transformer.json
recipe:
  model: transformer
  optimizer: adamw
  lr: 3e-3
  weight_decay: 0.01
  warmup_steps: 5
  decay: cosine
  clip_norm: 1.0
  batch_size: 32
  micro_batch: 16
cases:
  - compile: xla
    matrix: {precision: [fp32, bf16], ranks: [1, 2]}
  - compile: xla
    matrix: {precision: [fp16], loss_scale: [128, dynamic], ranks: [1, 2]}
