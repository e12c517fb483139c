# A small transformer language model on padded sentences: AdamW, dropout, clipping and accumulation.
name: lm_short
steps: 40
baseline: ../baselines/lm_short.json
recipe:
  model: transformer
  model_args: {dropout: 0.1}
  optimizer: adamw
  lr: 3e-3
  weight_decay: 0.01
  warmup_steps: 5
  decay: cosine
  clip_norm: 1.0
  batch_size: 32
  micro_batch: 16
cases:
  - name: fp32
  - matrix:
      precision: [fp16]
      level: [O1, O2]
      loss_scale: [1024, dynamic]
  - matrix:
      precision: [bf16]
      level: [O1, O2]
  - name: fp16_overflow
    precision: fp16
    initial_scale: 2**22
    growth_interval: 8
  - name: fp16_O2_resumed
    precision: fp16
    level: O2
    initial_scale: 2**22
    growth_interval: 8
    resume_at: 17
