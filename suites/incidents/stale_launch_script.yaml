# Launch scripts left over from a merge gave NaN in fp32 and fp16 alike. Here the left-over settings are a large
# learning rate with no warm-up. The verdict says that precision is not to blame, and how many seeds fail.
name: stale_launch_script
steps: 40
baseline: ../../baselines/stale_launch_script.json
recipe:
  model: transformer
  lr: 0.1
  warmup_steps: 8
  decay: cosine
cases:
  - name: left_over
    recipe: {lr: 30, warmup_steps: 0}
    seeds: 4
    expect: recipe-unstable
    matrix: {precision: [fp32, fp16]}
  - name: fixed
    seeds: 4
    matrix: {precision: [fp32, fp16]}
