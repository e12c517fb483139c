#!/usr/bin/env bash
# Two torchrun agents on loopback, as two nodes would run them. $1 is the port; $2 comes before the second's command.
port=$1 second=$2
shift 2
echo "inherited: [$MASTER_ADDR$MASTER_PORT$PET_MASTER_PORT$GLOO_SOCKET_IFNAME]"
export GLOO_SOCKET_IFNAME=lo
agent="python -m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port $port"
$second $agent --node-rank 1 "$@" &
$agent --node-rank 0 "$@"
wait
