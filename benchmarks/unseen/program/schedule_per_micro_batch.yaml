name: schedule_per_micro_batch
steps: 40
preload: true
reference:
  command: "{python} schedule_per_micro_batch.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} schedule_per_micro_batch.py bf16"
  - name: fault
    precision: bf16
    command: "{python} schedule_per_micro_batch.py bf16 --fault"
