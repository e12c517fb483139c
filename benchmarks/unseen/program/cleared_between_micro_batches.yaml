name: cleared_between_micro_batches
steps: 40
preload: true
reference:
  command: "{python} cleared_between_micro_batches.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} cleared_between_micro_batches.py bf16"
  - name: fault
    precision: bf16
    command: "{python} cleared_between_micro_batches.py bf16 --fault"
