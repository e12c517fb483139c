name: noise_without_tails
steps: 40
preload: true
reference:
  command: "{python} noise_without_tails.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} noise_without_tails.py bf16"
  - name: fault
    precision: bf16
    command: "{python} noise_without_tails.py bf16 --fault"
