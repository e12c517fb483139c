# convcheck run benchmarks/adapter --fresh-baseline. It needs peft, and downloads all-MiniLM-L6-v2.
name: adapter
steps: 12
reference:
  command: python train.py {scratch}
cases:
  - name: fsdp2_bf16
    precision: bf16
    command: &sharded torchrun --nproc-per-node 2 train.py {scratch} --bf16
  - {name: rate_too_high, precision: bf16, command: *sharded, plant: {learning_rate: 1.2}, expect: update-scale}
