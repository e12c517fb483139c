# torchvision's reference script applied DDP before apex's set-up, and failed. The fix put DDP after the optimizer, and
# days of training were run to rule out a stale optimizer or scheduler. These cases settle it in seconds.
name: set_up_order
steps: 24
baseline: ../../baselines/set_up_order.json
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
x-amp: &amp {precision: fp16, level: O1}   # DDP on one rank, so that one GPU is enough; init_order has two
cases:
  - {<<: *amp, name: ddp_before_set_up, apex_rules: true, order: [device, ddp, optimizer, precision, scheduler], expect: init-order}
  - {<<: *amp, name: ddp_after_optimizer, apex_rules: true, order: [device, optimizer, precision, scheduler, ddp]}
  - {<<: *amp, name: ddp_before_optimizer, order: [device, ddp, optimizer, precision, scheduler], same_as: ddp_after_optimizer}
  # What was feared, so that the two passes above mean something.
  - {<<: *amp, name: stale_optimizer, order: [device, optimizer, load, precision, scheduler, ddp], expect: stale-optimizer}
  - {<<: *amp, name: stale_scheduler, order: [device, optimizer, scheduler, optimizer, precision, ddp], expect: stale-scheduler}
