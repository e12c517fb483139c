# A transformer sharded with FSDP2 on 2 and 4 ranks, held to one process that accumulates the same batch.
name: fsdp2
steps: 20
baseline: ../baselines/fsdp2.json
recipe:
  model: transformer
  model_args: {dropout: 0.1}
  optimizer: adamw
  lr: 3e-3
  weight_decay: 0.01
  warmup_steps: 4
  clip_norm: 1.0
  batch_size: 32
  micro_batch: 8
cases:
  - {name: fp32_ranks4, shard: fsdp2, ranks: 4}
  - {name: bf16, shard: fsdp2, ranks: 2, precision: bf16}
  - {name: fp16_overflow_resumed, shard: fsdp2, ranks: 2, precision: fp16, initial_scale: 2**21, resume_at: 11}
  # Sharding replaces the parameters, and the optimizer keeps the old ones.
  - name: optimizer_before_sharding
    shard: fsdp2
    ranks: 2
    order: [device, optimizer, shard, scheduler]
    expect: stale-optimizer
