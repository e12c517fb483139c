name: released
steps: 10
preload: true
env: {DB_PASSWORD: sunshine42}
baseline: baseline.json
reference: {command: python train.py}
cases:
  - {name: fp16, command: python train.py fp16, precision: fp16}
  - {name: halved, command: python train.py halved}
  - {name: crash, command: python train.py crash}
