name: embedding_sum_saturates
steps: 40
preload: true
reference:
  command: "{python} embedding_sum_saturates.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} embedding_sum_saturates.py bf16"
  - name: fault
    precision: bf16
    command: "{python} embedding_sum_saturates.py bf16 --fault"
