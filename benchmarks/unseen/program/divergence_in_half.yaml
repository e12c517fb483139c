name: divergence_in_half
steps: 40
preload: true
reference:
  command: "{python} divergence_in_half.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} divergence_in_half.py bf16"
  - name: fault
    precision: bf16
    command: "{python} divergence_in_half.py bf16 --fault"
