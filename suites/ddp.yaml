# DistributedDataParallel on 2 and 4 ranks, held to each other and to one process that accumulates the same batch.
name: ddp
steps: 24
baseline: ../baselines/ddp.json
recipe:
  model: convnet
  image_size: 16
  batch_size: 32
  micro_batch: 8   # BatchNorm sees the same 8 images on any number of ranks
  lr: 0.1
  warmup_steps: 4
  decay: cosine
  weight_decay: 1e-4
  eval_every: 8
cases:
  - name: fp32
    matrix: {ranks: [1, 2, 4]}
    order: [device, optimizer, scheduler, ddp]
  - name: fp16
    precision: fp16
    matrix: {level: [O1, O2], ranks: [2, 4]}
  - name: bf16_ranks2
    precision: bf16
    ranks: 2
  # At the edge of overflow, some steps overflow on one rank only. All must skip them.
  - name: fp16_overflow
    precision: fp16
    initial_scale: 2**21
    growth_interval: 4
    matrix: {ranks: [2, 4]}
  - name: fp16_O2_resumed_ranks2
    precision: fp16
    level: O2
    ranks: 2
    growth_interval: 5
    resume_at: 11
