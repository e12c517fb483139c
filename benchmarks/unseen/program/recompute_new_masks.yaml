name: recompute_new_masks
steps: 40
preload: true
reference:
  command: "{python} recompute_new_masks.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} recompute_new_masks.py bf16"
  - name: fault
    precision: bf16
    command: "{python} recompute_new_masks.py bf16 --fault"
