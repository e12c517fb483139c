import pytest

from convcheck.execute.hardware import Gpu, Hardware
from convcheck.judge.jobs import why_it_cannot_run

V100, H100 = Gpu("0", "V100", 7), Gpu("0", "H100", 9)


@pytest.mark.parametrize(
    ("case", "hardware", "why"),
    [
        ({"precision": "tf32"}, Hardware("cpu", 2), "TF32 needs a GPU"),
        ({"compile": "xla"}, Hardware("cpu", 2), "`xla` extra"),
        ({"ranks": 2}, Hardware("cuda", 2, [H100]), "it needs 2 GPUs"),
        ({"precision": "bf16"}, Hardware("cuda", 2, [V100]), "V100 has no native bf16"),
        ({"precision": "bf16"}, Hardware("cuda", 2, [H100]), None),
        ({"ranks": 4}, Hardware("cpu", 2), None),
    ],
)
def test_what_the_hardware_cannot_run(lab, case, hardware, why):
    suite = lab.jobs(recipe={"micro_batch": 8}, cases=[{"name": "x", **case}]).suite
    reason = why_it_cannot_run(suite, suite.cases[0], hardware)
    assert reason is None if why is None else why in reason
