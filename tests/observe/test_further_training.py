import pytest

from convcheck.observe.further_training import further_training, places

OPENING = "def train(*_):\n    build()\n    for epoch in range(3):\n        step()\n"
CALL, ROUND = "a further call of {} at p.py:{}", "any further round of the loop at p.py:{}"


@pytest.mark.parametrize(
    ("program", "named"),
    [
        ("train(1); train(2)", [CALL.format("train", 5)]),
        ("if 1:\n    train()\nprint(\n    train())", [CALL.format("train", 8)]),
        ("build()\nstep()\nbuild()\nstep()", [CALL.format("step", 8)]),
        ("for seed in range(3):\n    train(seed)", [ROUND.format(5)]),
        ("for fold, _ in enumerate(iter('ab')):\n    build()\n    while 1:\n        step()", [ROUND.format(5)]),
        ("scores = [train(seed) for seed in (1, 2)]", [ROUND.format(5)]),
        ("train()", []),
        ("build()\nfor epoch in range(3):\n    step()\nstep()", []),
        ("if 1:\n    train()\nelse:\n    train()", []),
        ("train()\nif 0:\n    train()", []),
        ("try:\n    train()\nexcept OSError:\n    train()", []),
        ("def main():\n    if 1:\n        return train()\n    train()\nmain()", []),
        ("train()\nif 1:\n    exit()\ntrain()", []),
        ("train()\ndef unused():\n    train()", []),
        ("seeds = [7]\nfor seed in seeds:\n    train(seed)", []),
        ("runs = 1\nfor _ in range(runs):\n    train()", []),
        ("for seed in (1, 2):\n    if seed == 2:\n        train()", []),
        ("for attempt in range(3):\n    train()\n    break", []),
        ("for epoch in range(3):\n    if epoch == 0:\n        build()\n    step()", []),
        ("def epoch(n):\n    if n == 0:\n        build()\n    step()\nfor n in range(3):\n    epoch(n)", []),
    ],
)
def test_only_a_sure_repeat_is_named(tmp_path, monkeypatch, program, named):
    built = []

    def stop():
        raise SystemExit([x for x in further_training(built) if "p.py" in x])

    (tmp_path / "p.py").write_text(OPENING + program)
    monkeypatch.chdir(tmp_path)
    code = compile(OPENING + program, str(tmp_path / "p.py"), "exec")
    with pytest.raises(SystemExit) as stopped:
        exec(code, {"build": lambda: built.extend(places()), "step": stop})
    assert stopped.value.code == named


def test_a_real_run_names_its_second_training(lab):
    (lab.programs / "twice.py").write_text("import runpy\nrunpy.run_path('mlp.py')\nrunpy.run_path('mlp.py')\n")
    assert lab.watch("python twice.py").ranks[0].unjudged == ["a further call of runpy.run_path at twice.py:3"]
