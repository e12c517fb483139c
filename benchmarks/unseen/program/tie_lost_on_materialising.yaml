name: tie_lost_on_materialising
steps: 40
preload: true
reference:
  command: "{python} tie_lost_on_materialising.py fp32"
cases:
  - name: fixed
    precision: bf16
    command: "{python} tie_lost_on_materialising.py bf16"
  - name: fault
    precision: bf16
    command: "{python} tie_lost_on_materialising.py bf16 --fault"
