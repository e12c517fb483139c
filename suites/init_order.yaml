# Orders of set-up that people really write. The safe ones end in the same weights, bit for bit; each of the others
# fails with the cause that it expects. `precision` is apex's amp.initialize; `load` loads weights with assign=True.
name: init_order
steps: 24
baseline: ../baselines/init_order.json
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
x-O1: &O1 {precision: fp16, level: O1, ranks: 2}
x-O2: &O2 {precision: fp16, level: O2, ranks: 2}
x-safe-O1: &safe_O1 {<<: *O1, same_as: ddp_after_optimizer_O1}
x-safe-O2: &safe_O2 {<<: *O2, same_as: ddp_after_optimizer_O2}
x-both: &both {precision: fp16, matrix: {level: [O1, O2]}}
cases:
  # Safe
  - {<<: *O1, name: ddp_after_optimizer_O1, apex_rules: true, order: &apex [device, optimizer, precision, scheduler, ddp]}
  - {<<: *O2, name: ddp_after_optimizer_O2, apex_rules: true, order: *apex}
  - {<<: *safe_O1, name: ddp_before_optimizer_O1, order: [device, ddp, optimizer, precision, scheduler]}
  # The model is cast before DDP wraps it, and the optimizer gets its master weights afterwards.
  - {<<: *safe_O2, name: ddp_before_optimizer_O2, order: [device, precision, ddp, optimizer, precision, scheduler]}
  - {<<: *safe_O1, name: scheduler_early_O1, order: &early [device, optimizer, scheduler, precision, ddp]}
  - {<<: *safe_O2, name: scheduler_early_O2, order: *early}
  - {<<: *safe_O1, name: scheduler_last_O1, order: &last [device, optimizer, precision, ddp, scheduler]}
  - {<<: *safe_O2, name: scheduler_last_O2, order: *last}
  - {<<: *safe_O1, name: optimizer_before_device_O1, order: &late [optimizer, device, precision, scheduler, ddp]}
  - {<<: *safe_O2, name: optimizer_before_device_O2, order: *late}
  - {<<: *safe_O1, name: load_first_O1, order: &load [load, device, optimizer, precision, scheduler, ddp]}
  - {<<: *safe_O2, name: load_first_O2, order: *load}

  # Refused by apex
  - {<<: *both, name: apex_ddp_first, apex_rules: true, expect: init-order, order: [device, ddp, optimizer, precision, scheduler]}
  - {<<: *both, name: apex_half_first, apex_rules: true, expect: init-order, order: [device, half, optimizer, precision, scheduler]}
  - {<<: *both, name: apex_twice, apex_rules: true, expect: init-order, order: [device, optimizer, precision, precision, scheduler]}

  # These run, and train wrongly
  - {<<: *both, name: load_after_optimizer, expect: stale-optimizer, order: [device, optimizer, load, precision, scheduler]}
  - {<<: *both, name: optimizer_rebuilt, expect: stale-scheduler, order: [device, optimizer, scheduler, optimizer, precision]}
  - {<<: *both, name: load_after_ddp, ranks: 2, expect: rank-divergence, order: [device, precision, ddp, load, optimizer, precision, scheduler]}
  - {<<: *O2, name: cast_after_ddp_O2, expect: rank-divergence, order: [device, ddp, optimizer, precision, scheduler]}
