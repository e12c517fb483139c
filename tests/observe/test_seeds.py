"""Generators that are created without a seed repeat from run to run, and secrets do not."""

import ast
import os
import subprocess
import sys

import pytest

PROGRAM = """
from convcheck.observe import seeds
seeds.install()
import multiprocessing, os, random, secrets, subprocess, sys, tempfile, uuid
import numpy as np

def draw():
    generators = [np.random.default_rng(), np.random.default_rng(), np.random.RandomState(), random.Random()]
    generators += [np.random.Generator(np.random.Philox()), np.random.default_rng(np.random.SeedSequence())]
    return [x.random() for x in generators] + [random.random()]

def child(name):
    print((name, draw()), flush=True)

if __name__ == "__main__" and sys.argv[1] == "child":
    child("subprocess")
elif __name__ == "__main__":
    if "library" in sys.argv:
        exec(compile("np.random.default_rng()", "/site-packages/other.py", "exec"), {"np": np, "__name__": "other"})
    print(("first", [random.random(), np.random.random()]), flush=True)
    random.seed(), np.random.seed()
    print(("main", [*draw(), np.random.random()]), flush=True)
    print(("seeded", [np.random.default_rng(3).random(), random.Random(3).random()]), flush=True)
    cache = {"random": random, "__name__": "datasets.fingerprint"}
    exec("name = random.Random().random()", cache)
    hidden = [os.urandom(8), secrets.token_hex(), uuid.uuid4().hex, random.SystemRandom().random(), tempfile.mktemp()]
    print(("secret", [*hidden, cache["name"]]), flush=True)
    for method in ["fork", "fork", "spawn", "forkserver"] if "children" in sys.argv else []:
        process = multiprocessing.get_context(method).Process(target=child, args=[method])
        process.start(), process.join()
    for env in [None, dict(os.environ)] if "children" in sys.argv else []:
        subprocess.run([sys.executable, __file__, "child"], env=env)
"""


@pytest.fixture(scope="module")
def draws(tmp_path_factory, repository):
    """Return a function that runs the program, and gives what it drew by the name of each line that it printed."""
    script = tmp_path_factory.mktemp("seeds") / "draws.py"
    script.write_text(PROGRAM)

    def run(*words, **env):
        env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(repository), "OPENBLAS_NUM_THREADS": "1", **env}
        output = subprocess.check_output([sys.executable, script, "main", *words], env=env, text=True)
        drawn = {}
        for name, values in map(ast.literal_eval, output.splitlines()):
            drawn.setdefault(name, []).extend(values)
        return drawn

    return run


def test_each_generator_in_each_process_has_its_own_repeatable_stream(draws):
    one, other = draws("children"), draws("children", "library")
    assert not set(one.pop("secret")) & set(other.pop("secret"))
    assert one == other
    assert one.pop("seeded") == [0.08564916714362436, 0.23796462709189137]
    # The global generator of a first child starts as its parent's does, which the first line shows.
    assert one.pop("first")[0] in one["subprocess"]
    values = [x for drawn in one.values() for x in drawn]
    assert len(set(values)) == len(values) == 8 + 6 * 7


def test_ranks_draw_different_numbers_under_any_launcher(draws):
    first, second = (draws(RANK=rank, SLURM_PROCID="5") for rank in "01")
    assert not {*first["first"], *first["main"]} & {*second["first"], *second["main"]}
    for launcher in ({"SLURM_PROCID": "1"}, {"OMPI_COMM_WORLD_RANK": "1", "SLURM_PROCID": "0"}):
        assert draws(**launcher)["main"] == second["main"]


TRAINING = """
import numpy as np, torch

class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        generator = torch.Generator()
        generator.seed()
        return torch.tensor([np.random.default_rng().random(), torch.rand((), generator=generator)])

torch.seed()
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(3):
    for x in torch.utils.data.DataLoader(Noise(), 4, num_workers=2):
        model(x).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
"""


def test_torch_and_its_workers_repeat_and_no_batch_comes_twice(lab):
    (lab.programs / "unseeded.py").write_text(TRAINING)
    one, other = (lab.watch(f"python unseeded.py {x}", 4).ranks[0] for x in "ab")
    assert [x.loss for x in one.steps] == [x.loss for x in other.steps]
    assert len({repr(x.data) for x in one.steps}) == 4
