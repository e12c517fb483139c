name: left_in_eval
steps: 40
preload: true
reference:
  command: "{python} left_in_eval.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} left_in_eval.py bf16"
  - name: fault
    precision: bf16
    command: "{python} left_in_eval.py bf16 --fault"
