name: labels_shifted_twice
steps: 40
preload: true
reference:
  command: "{python} labels_shifted_twice.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} labels_shifted_twice.py bf16"
  - name: fault
    precision: bf16
    command: "{python} labels_shifted_twice.py bf16 --fault"
