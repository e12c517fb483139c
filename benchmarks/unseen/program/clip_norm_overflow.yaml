name: clip_norm_overflow
steps: 40
preload: true
reference:
  command: "{python} clip_norm_overflow.py fp32"
cases:
  - name: fixed
    precision: fp16
    command: "{python} clip_norm_overflow.py fp16"
  - name: fault
    precision: fp16
    command: "{python} clip_norm_overflow.py fp16 --fault"
