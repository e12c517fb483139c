# Try it with: convcheck run examples/digits/suite.yaml --fresh-baseline
name: digits
steps: 40
preload: true   # forks each `python` run from a process that has imported torch
reference:
  command: python train.py
cases:
  - name: fp16
    precision: fp16
    command: python train.py --precision fp16
  - name: bf16
    precision: bf16
    command: python train.py --precision bf16
  - name: fp16_ddp
    precision: fp16
    command: torchrun --nproc-per-node 2 train.py --precision fp16
  - name: forgot_to_unscale
    precision: fp16
    command: python train.py --precision fp16 --forget-unscale
    expect: clip-before-unscale
