# torchvision's ResNet-50 on the UCI digits, enlarged to 32x32.
name: rn50_short
steps: 20
baseline: ../baselines/rn50_short.json
recipe:
  model: resnet50
  residual_gain: 0.1   # a calmer start, which keeps the bands narrow
  batch_size: 32
  micro_batch: 16      # BatchNorm sees the same 16 images in one process as on two ranks
  lr: 0.005
  warmup_steps: 4
  decay: cosine
  weight_decay: 1e-4
  eval_every: 10
cases:
  - name: fp32
  - name: fp16_O1_static128
    precision: fp16
    loss_scale: 128
  # Starts too high and grows quickly, so that the scaler overflows, skips, backs off and grows.
  - name: fp16_O1_dynamic
    precision: fp16
    loss_scale: dynamic
    initial_scale: 2**18
    growth_interval: 6
  - name: fp16_O2
    precision: fp16
    level: O2
    initial_scale: 2**10
  - name: bf16
    precision: bf16
  - name: fp16_ddp_after_optimizer
    precision: fp16
    initial_scale: 2**10
    ranks: 2
    order: [device, optimizer, precision, scheduler, ddp]
    apex_rules: true
  - name: fp16_xla
    precision: fp16
    loss_scale: 128
    compile: xla
