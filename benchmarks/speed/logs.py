"""How long `convcheck compare` takes over a million points, and how much memory it needs for ten million."""

import json
from pathlib import Path

import numpy as np
from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event

from benchmarks.speed.measure import Ratio, Rounds, convcheck

_POINTS = 1_000_000


def _framed(event: Event) -> bytes:
    """Encode an event as a TFRecord. TensorBoard's own writer would take minutes."""

    def with_sum(data: bytes) -> bytes:
        plain = crc32c(data)
        return data + (((plain >> 15 | plain << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")

    record = event.SerializeToString()
    return with_sum(len(record).to_bytes(8, "little")) + with_sum(record)


def rounds(folder: Path) -> Rounds:
    steps = np.arange(_POINTS)
    losses = (2 + 8 * np.exp(-steps / 1e5) + np.random.default_rng(0).normal(0, 0.05, _POINTS)).tolist()
    (folder / "CSV").write_text("step,loss,lr\n" + "".join(f"{x},{y},0.001\n" for x, y in enumerate(losses)))
    (folder / "JSON Lines").write_text("".join(json.dumps({"step": x, "loss": y}) + "\n" for x, y in enumerate(losses)))
    events = (Event(step=x, summary={"value": [{"tag": "loss", "simple_value": y}]}) for x, y in enumerate(losses))
    (folder / "TensorBoard").write_bytes(_framed(Event(file_version="brain.Event:2")) + b"".join(map(_framed, events)))
    with (folder / "large.csv").open("w") as large:
        large.write("step,loss,lr,grad_norm\n")
        large.writelines(f"{x},{losses[x // 10]},0.001,{losses[x % _POINTS]}\n" for x in range(10 * _POINTS))
    while True:
        peak = convcheck("compare", "large.csv", cwd=folder).own_mib
        memory = Ratio("`compare`, ten million rows of CSV, in peak memory ÷ 1 GB", peak, 1e9 / 2**20, 1, "MiB")
        costs = {name: convcheck("compare", name, cwd=folder) for name in ("CSV", "JSON Lines", "TensorBoard")}
        yield [
            Ratio(f"`compare`, a million points of {name} ({x.own_mib:.0f} MiB) ÷ 20 seconds", x.seconds, 20, 1)
            for name, x in costs.items()
        ] + [memory]
