# fp16 with XLA on 8 GPUs went NaN by step 20, and the cause was never found. The planted fault is a stand-in for it:
# XLA gets one operator wrong, in half precision only. Try: convcheck explain incidents/xla_nan -k miscompiled
name: xla_nan
steps: 24
baseline: ../../baselines/xla_nan.json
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
x-incident: &incident {precision: fp16, loss_scale: 128, compile: xla, ranks: 2}
cases:
  - {<<: *incident, name: miscompiled, plant: {miscompile: convolution_backward}, expect: kernel-mismatch}
  - {<<: *incident, name: sound}
  # For a machine with one GPU.
  - {<<: *incident, name: miscompiled_one_rank, ranks: 1, plant: {miscompile: convolution_backward}, expect: kernel-mismatch}
  - {<<: *incident, name: sound_one_rank, ranks: 1}
