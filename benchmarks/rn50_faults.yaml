# Small faults planted in rn50_short's fp16 case, against its baseline. Each must be caught.
name: rn50_faults
steps: 20
baseline: ../baselines/rn50_short.json
recipe:
  model: resnet50
  residual_gain: 0.1
  batch_size: 32
  micro_batch: 16
  lr: 0.005
  warmup_steps: 4
  decay: cosine
  weight_decay: 1e-4
x-fp16: &fp16 {precision: fp16, loss_scale: 128}
cases:
  - {<<: *fp16, name: rate_5_percent_high, plant: {learning_rate: 1.05}, expect: update-scale}
  - {<<: *fp16, name: rate_10_percent_high, plant: {learning_rate: 1.1}, expect: update-scale}
  - {<<: *fp16, name: gradients_25_percent_high, plant: {gradient: 1.25}, expect: gradient-scale}
  - {<<: *fp16, name: one_layer_frozen, plant: {freeze: layer3.2.conv2}, expect: update-scale}
