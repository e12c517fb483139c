# ResNet-50 in fp16 with no loss scaling, at batch 256 with 1000 classes. On ImageNet it looked healthy for four
# epochs and then fell to chance. The underflow can be measured at the first step.
name: no_loss_scaling
steps: 2
baseline: ../../baselines/no_loss_scaling.json
must_learn: false   # 1000 classes are not learnt in two steps
recipe:
  model: resnet50
  residual_gain: 0.1
  data: generated
  classes: 1000
  batch_size: 256
  lr: 0.01
  weight_decay: 1e-4
  eval_every: 0
cases:
  - {name: unscaled, precision: fp16, level: O2, loss_scale: none, expect: gradient-underflow}
  - {name: static128, precision: fp16, level: O2, loss_scale: 128}
  - {name: dynamic, precision: fp16, level: O2, loss_scale: dynamic}
