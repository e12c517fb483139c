# ResNet-18's forward and backward, compiled by XLA. rn50_short has a ResNet-50 case.
name: xla_resnet
steps: 16
baseline: ../../baselines/xla_resnet.json
recipe:
  model: resnet18
  residual_gain: 0.1
  batch_size: 32
  micro_batch: 16
  lr: 0.005
  warmup_steps: 4
  decay: cosine
  weight_decay: 1e-4
  eval_every: 16
cases:
  - compile: xla
    matrix: {precision: [fp32, bf16], ranks: [1, 2]}
  - compile: xla
    matrix: {precision: [fp16], loss_scale: [128, dynamic], ranks: [1, 2]}
