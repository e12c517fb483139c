# The full matrix at ImageNet's size, on 1, 2 and 8 GPUs. It is opt-in, and ships without a baseline: record one on
# your own GPUs with the refresh workflow. For ImageNet itself, replace `data` and `samples` by `folder: PATH`.
name: rn50_full
steps: 100
baseline: ../../baselines/rn50_full.json
needs_gpu: true
timeout: 1 h
recipe:
  model: resnet50
  residual_gain: 0.1
  data: generated
  samples: 4096
  image_size: 224
  classes: 1000
  batch_size: 256
  micro_batch: 32      # BatchNorm sees the same 32 images on 1 GPU as on 8
  lr: 0.05
  warmup_steps: 20
  decay: cosine
  weight_decay: 1e-4
  eval_every: 25
  eval_samples: 256
cases:
  - matrix: {precision: [fp32, tf32, bf16], ranks: [1, 2, 8]}
  - apex_rules: true
    matrix: {precision: [fp16], level: [O1, O2], loss_scale: [128, dynamic], ranks: [1, 2, 8]}
  - name: xla
    compile: xla
    matrix: {precision: [fp32, bf16], ranks: [1, 2, 8]}
  - name: xla
    compile: xla
    matrix: {precision: [fp16], loss_scale: [128, dynamic], ranks: [1, 2, 8]}
  - name: fp16_ddp_before_optimizer
    precision: fp16
    order: [device, ddp, optimizer, precision, scheduler]
    matrix: {ranks: [2, 8]}
