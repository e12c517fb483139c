name: epsilon_follows_dtype
steps: 40
preload: true
reference:
  command: "{python} epsilon_follows_dtype.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} epsilon_follows_dtype.py bf16"
  - name: fault
    precision: bf16
    command: "{python} epsilon_follows_dtype.py bf16 --fault"
