"""To the program, a fork that has libraries loaded is the same as a new process."""

import os
import re
import sys
from pathlib import Path

import pytest

from convcheck.core.errors import ConvcheckWarning, SuiteError
from convcheck.runner.launch import python_arguments
from convcheck.runner.run_errors import find_run_error
from convcheck.trace.usage import Usage

pytestmark = pytest.mark.filterwarnings("ignore:.*eager_library")
REPOSITORY = Path(__file__).parents[2]
PRELOAD = ["big", "eager_library"]  # the same in every test, so that they share one server
TRAIN = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(5):
    model(torch.ones(2, 4)).sum().backward()
    clip(model.parameters(), 0.25)
    optimizer.step()
"""
# In a new process, an optimizer would spend seconds on importing torch._dynamo.
TRAIN_BY_HAND = """
import torch
model = torch.nn.Linear(4, 1, bias=False)
for _ in range(5):
    model(torch.ones(2, 4)).sum().backward()
    model.weight.data.sub_(model.weight.grad)
    model.zero_grad()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library") / "site-packages"
    (folder / "big").mkdir(parents=True)
    for at in range(6):
        (folder / "big" / f"part{at}.py").touch()
    (folder / "small.py").touch()
    (folder / "dependency.py").touch()
    (folder / "eager_library.py").write_text(f"open('{folder}/settings.json', 'w').close()")
    (folder / "big" / "__init__.py").write_text(
        "import os, dependency\nfrom torch.nn.utils import clip_grad_norm_ as clip\n"
        "from big import part0, part1, part2, part3, part4, part5\n"
        "PID, MODE = os.getpid(), os.environ.get('MODE')\n"
    )
    return folder


def watched(lab, library, name, opening, mode="fast", training=TRAIN):
    script = lab.programs / name
    script.parent.mkdir(exist_ok=True)
    script.write_text(f"import os, big\nclip = big.clip\n{opening}\n{training}")
    env = {"MODE": mode, "PYTHONPATH": f"{library}:nearby:{REPOSITORY}"}
    run = lab.watch(f"python {name}", preload=PRELOAD, env=env)
    return run, (run.folder / "rank0.log").read_text()


def test_a_listed_library_is_loaded_once_under_the_suites_variables(lab, library):
    (lab.programs / "nearby").mkdir()
    (lab.programs / "nearby" / "helper.py").touch()
    run, log = watched(lab, library, "forked.py", "import helper\nprint(big.MODE, big.PID != os.getpid())")
    assert log == "fast True\n"
    # It took the function from torch before the observer wrapped it.
    assert [x.limit for x in run.ranks[0].steps[0].clips] == [0.25]


def test_the_programs_own_module_goes_before_a_loaded_one_of_its_name(lab, library):
    (lab.programs / "own").mkdir()
    (lab.programs / "own" / "big.py").write_text("clip, MODE = None, 'own'\n")
    assert watched(lab, library, "own/train.py", "print(big.MODE)", training="")[1] == "own\n"


def test_a_variable_that_is_new_in_each_run_needs_a_new_process_which_tells_its_imports(lab, library):
    with pytest.warns(ConvcheckWarning, match="{scratch}"):
        opening = "import small\nprint(big.PID == os.getpid())"
        run, log = watched(lab, library, "afresh.py", opening, "{scratch}", TRAIN_BY_HAND)
    assert (log, Usage.load(run.folder).imports) == ("True\n", ["big"])
    assert {"dependency", "big.part0"} & {*Usage.load(run.folder).dependencies["big"]} == {"dependency"}
    assert "big" not in sys.modules


def test_a_module_that_writes_as_it_loads_is_not_preloaded_and_is_named(lab, library):
    run, _ = watched(lab, library, "eager.py", "import eager_library")
    assert (find_run_error(run), run.ending.changes.discarded) == (None, [f"{library}/settings.json"])
    assert not (library / "settings.json").exists()
    assert list(run.ending.failed_imports) == ["eager_library"]
    assert any("eager_library" in notice and "PermissionError" in notice for notice in lab.machine.notices)


@pytest.mark.parametrize(
    ("written", "meant"), [("yes", True), (0, False), ("timm", ["timm"]), ("a.b, c", ["a.b", "c"]), ([], [])]
)
def test_the_forms_of_the_preload_key(lab, written, meant):
    assert lab.jobs(reference={"command": "x"}, preload=written).suite.file.preload == meant


@pytest.mark.parametrize("written", ["scikit-learn", [1], {"a": 1}, 7])
def test_what_is_no_module_is_refused(lab, written):
    with pytest.raises(SuiteError, match=r"`preload`.*module"):
        lab.jobs(reference={"command": "x"}, preload=written)


RANK = """
import signal, sys
print(os.environ["RANK"], big.PID != os.getpid(), os.path.basename(sys.path[0]), os.getcwd() in sys.path, sys.argv[1:])
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
torch.distributed.init_process_group("gloo")
if "dies" in sys.argv and os.environ["RANK"] == "1":
    os._exit(3)
if "raises" in sys.argv and os.environ["RANK"] == "1":
    raise ValueError("the cause")
torch.distributed.barrier()
"""


def launched(lab, library, launcher, word):
    (lab.programs / "ranks").mkdir(exist_ok=True)
    (lab.programs / "ranks" / "train.py").write_text(f"import os, big, torch\nclip = big.clip\n{RANK}{TRAIN}")
    env = {"MODE": "fast", "PYTHONPATH": f"{library}:nearby:{REPOSITORY}"}
    run = lab.watch(f"{launcher} --nproc-per-node 2 ranks/train.py {word}", preload=PRELOAD, env=env)
    return run, (run.folder / "rank0.log").read_text()


@pytest.mark.parametrize("launcher", ["torchrun --tee 1", "python -u -m torch.distributed.run --tee 1"])
def test_the_ranks_of_torchrun_are_forks_too(lab, library, launcher):
    run, log = launched(lab, library, launcher, "word")
    assert [len(trace.steps) for trace in run.ranks] == [3, 3], log
    assert all(f"[default{rank}]:{rank} True ranks False ['word']" in log for rank in (0, 1))


def test_the_exception_of_a_forked_rank_is_shown_and_not_what_the_other_made_of_it(lab, library):
    reason = find_run_error(launched(lab, library, "torchrun", "raises")[0])
    assert reason.endswith("[rank1]: ValueError: the cause")


@pytest.mark.parametrize("command", ["python ./itself/../itself/main.py a", "python -u -m itself.main a"])
def test_a_fork_has_the_argv_path_and_main_module_of_a_new_process(lab, command):
    (lab.programs / "itself").mkdir(exist_ok=True)
    (lab.programs / "itself" / "main.py").write_text(
        "import os, sys\n"
        "told = [__file__, sys.argv, sys.orig_argv, sys.path[0], type(__loader__), __package__]\n"
        "print(str(told).replace(os.getcwd(), 'CWD'), vars(sys.modules['__main__']) is globals())\n"
        "sys.excepthook = lambda kind, error, entry: print('hooked', error)\n"
        "raise ValueError('it')\n"
    )
    forked, new = ((lab.watch(command, preload=x).folder / "rank0.log").read_text() for x in (True, False))
    assert forked == new and new.endswith("True\nhooked it\n")


def test_torchrun_learns_how_a_forked_rank_ended(lab, library):
    run, log = launched(lab, library, "torchrun", "dies")
    assert run.ending.status == "crashed"
    assert re.search(r"exitcode *: 3 ", log)


@pytest.mark.parametrize(
    ("command", "arguments"),
    [
        ("{bin}/python -u train.py -u", "train.py -u"),
        ("{bin}/torchrun train.py", "-m torch.distributed.run train.py"),
        ("{bin}/python -O train.py", None),
        ("{bin}/python -u", None),
        ("{bin}/python -P -m train", "-P -m train"),
        ("{bin}/python -P -c pass", None),
        ("/elsewhere/python train.py", None),
        ("/elsewhere/torchrun train.py", None),
    ],
)
def test_which_commands_a_fork_can_run(command, arguments):
    argv = [word.format(bin=os.path.dirname(sys.executable)) for word in command.split()]
    assert python_arguments(argv) == (arguments and arguments.split())
