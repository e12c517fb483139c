# A uniform sample rounded to 0 in fp16 and went into a logarithm. No loss scale helps. The verdict names the step,
# the module and the operator.
name: noise_layer
steps: 24
baseline: ../../baselines/noise_layer.json
recipe:
  model: noise_layer:classifier
  image_size: 8
  lr: 0.02
cases:
  - name: noise_in_fp16
    precision: fp16
    expect: non-finite
    matrix: {loss_scale: [128, dynamic]}
  - name: noise_in_fp32
    precision: fp16
    recipe: {model_args: {noise_in_fp32: true}}
