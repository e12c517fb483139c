#!/usr/bin/env bash
# Two torchrun agents on loopback, as two nodes would run them. $1 is the port.
port=$1
shift
echo "inherited: [$MASTER_ADDR$MASTER_PORT$PET_MASTER_PORT$GLOO_SOCKET_IFNAME]"
export GLOO_SOCKET_IFNAME=lo
agent="python -m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port $port"
$agent --node-rank 1 "$@" &
$agent --node-rank 0 "$@"
wait
