name: scaler_per_epoch
steps: 40
preload: true
reference:
  command: "{python} scaler_per_epoch.py fp32"
cases:
  - name: fixed
    precision: fp16
    command: "{python} scaler_per_epoch.py fp16"
  - name: fault
    precision: fp16
    command: "{python} scaler_per_epoch.py fp16 --fault"
