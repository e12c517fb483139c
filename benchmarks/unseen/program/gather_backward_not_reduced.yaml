name: gather_backward_not_reduced
steps: 40
env: {GLOO_SOCKET_IFNAME: lo}
reference:
  command: "{python} gather_backward_not_reduced.py fp32"
cases:
  - name: fixed
    precision: fp32
    command: "{python} -m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 gather_backward_not_reduced.py fp32"
  - name: fault
    precision: fp32
    command: "{python} -m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 gather_backward_not_reduced.py fp32 --fault"
