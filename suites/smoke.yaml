# A first look in under 30 s: a small conv net on the UCI digits.
name: smoke
steps: 24
baseline: ../baselines/smoke.json
recipe:
  model: convnet
  image_size: 16
  lr: 0.1
  warmup_steps: 4
  decay: cosine
  weight_decay: 1e-4
  eval_every: 8
cases:
  - name: fp32
  - matrix:
      precision: [fp16]
      level: [O1, O2]
      loss_scale: [128, dynamic]
  - name: bf16
    precision: bf16
  # Starts too high and grows quickly, so that the scaler overflows, skips, backs off and grows.
  - name: fp16_overflow
    precision: fp16
    initial_scale: 2**20
    growth_interval: 5
