# A transformer whose blocks multiply in fp8, with bf16 around them.
name: fp8
steps: 20
baseline: ../baselines/fp8.json
recipe:
  model: transformer
  optimizer: adamw
  lr: 3e-3
  weight_decay: 0.01
  warmup_steps: 4
  clip_norm: 1.0
  batch_size: 16
cases:
  - {name: fp8, precision: fp8}
  - {name: scale_too_large, precision: fp8, plant: {fp8_scale: 4}, expect: precision-loss}
  - {name: rate_too_high, precision: fp8, plant: {learning_rate: 1.3}, expect: update-scale}
