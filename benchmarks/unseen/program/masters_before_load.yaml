name: masters_before_load
steps: 40
preload: true
reference:
  command: "{python} masters_before_load.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} masters_before_load.py bf16"
  - name: fault
    precision: bf16
    command: "{python} masters_before_load.py bf16 --fault"
