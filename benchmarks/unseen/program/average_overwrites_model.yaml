name: average_overwrites_model
steps: 40
preload: true
reference:
  command: "{python} average_overwrites_model.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} average_overwrites_model.py bf16"
  - name: fault
    precision: bf16
    command: "{python} average_overwrites_model.py bf16 --fault"
