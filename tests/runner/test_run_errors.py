"""A run that cannot be judged never passes, and says why."""

import itertools
import textwrap

import pytest
from chosen_experiments import only_experiments

from convcheck.runner import forked_python
from convcheck.runner.job import Ending, Job, Run, log_file
from convcheck.runner.run_errors import excerpt, file_warnings, find_run_error
from convcheck.sandbox.journal import Changes
from convcheck.trace.run_plan import RunPlan

ENDINGS = [
    ("python mlp.py at=4 do=1/0", ["code 1 after step 3. ZeroDivisionError"]),
    ("python mlp.py at=4 do=sys.exit(0)", ["ended after 3 of 20 steps", "lower `steps:`"]),
    ("python mlp.py at=1 'do=print(777);sys.exit(0)'", ["no optimizer step", "777"]),
    ("python raw_weights.py finished", ["ended normally", "steps left to take"]),
    ("python mlp.py at=4 do=os.kill(os.getpid(),9)", ["killed by SIGKILL", "memory"]),
    ("python mlp.py at=4 do=os.abort()", ["killed by SIGABRT"]),
    ("python mlp.py at=4 do=torch.empty(2**46)", ["It ran out of memory"]),
    ("python mlp.py at=4 do=bare(x.half())", ['"{folder}/mlp.py", line', "same dtype"]),
    ("python mlp.py at=4 do=torch.Tensor.is_mps=True", ["cannot judge this program: it trains on MPS"]),
    ("python nowhere.py", ["before its first optimizer step", "nowhere.py"]),
    ("no-such-program", ["no program `no-such-program` on PATH"]),
    ("mlp.py", ["Write `python mlp.py`"]),
]


@pytest.mark.parametrize(("command", "phrases"), ENDINGS, ids=[ending[0] for ending in ENDINGS])
def test_is_an_error_with_its_reason(lab, command, phrases):
    result = lab.judge(command)
    assert result.outcome == "error"
    assert [x for x in phrases if x.format(folder=lab.programs) not in result.reason] == [], result.reason
    assert result.seconds > 0 or "could not be started" in result.reason


def once_it_got_there(reason_after, sign):
    """A busy machine may not reach the hang in a few seconds. Then it gets longer."""
    for seconds in (1, 3, 15, 300):
        if sign in (reason := reason_after(seconds)):
            break
    return reason


def test_a_hung_rank_is_named(lab):
    words = "forked_ranks at=4 do=time.sleep(1000)"
    assert "Rank 1 hung" in once_it_got_there(lambda seconds: lab.mlp(words, timeout=seconds).reason, "Rank 1 hung")


def test_a_time_out_does_not_send_the_signals_on_which_slurm_jobs_are_requeued(lab):
    handlers = "[signal.signal(x, lambda *_: print('requeued')) for x in (signal.SIGUSR1, signal.SIGUSR2)]"
    command = ["python", "-c", f"import signal, time; {handlers}; print('waiting'); time.sleep(1000)"]
    reason = once_it_got_there(lambda seconds: find_run_error(lab.watch(command, timeout=seconds)), "waiting")
    assert 'File "<string>", line 1' in reason and "requeued" not in reason


def test_a_secret_in_the_log_stays_out_of_the_reason(lab):
    result = lab.judge("sh -c 'echo $API_TOKEN; exit 1'", env={"API_TOKEN": "hunter2-hunter2"})
    assert "[API_TOKEN]" in result.reason
    assert "hunter2" not in result.reason


@only_experiments()
def test_a_program_that_swallows_the_stop_is_still_stopped(lab):
    (lab.programs / "stubborn.py").write_text(
        "import contextlib, runpy\nwhile True:\n  with contextlib.suppress(BaseException): runpy.run_path('mlp.py')\n"
    )
    assert lab.judge("python stubborn.py", timeout=120).outcome == "passed"


@pytest.mark.parametrize("how", ["os._exit(3)", "time.sleep(1000)"])
def test_a_built_in_rank_that_dies_or_hangs_gives_its_own_log(lab, how):
    (lab.programs / f"fails{len(how)}.py").write_text(
        "import os, time, torch\n"
        "class Model(torch.nn.Linear):\n"
        "    calls = 0\n"
        "    def forward(self, x):\n"
        "        self.calls += 1\n"
        "        if self.calls == 2 and os.environ['RANK'] == '1':\n"
        f"            print('last words', flush=True); {how}\n"
        "        return super().forward(x.flatten(1))\n"
        "def make(): return Model(192, 10)\n"
    )
    recipe = {"model": f"fails{len(how)}:make", "image_size": 8, "micro_batch": 16}
    reason = once_it_got_there(lambda seconds: find_run_error(lab.train(recipe, ranks=2, timeout=seconds)), "Rank 1 ")
    assert reason.startswith("Rank 1 "), reason
    assert "rank1.log" in reason
    assert "last words" in reason


@pytest.mark.parametrize(
    "code", ["torch.ones(1).cuda()", "assert torch.cuda.is_available()", "sys.exit('This script requires a GPU.')"]
)
def test_a_demand_for_cuda_where_there_is_none_takes_one_line(lab, code):
    (lab.programs / "demands.py").write_text(f"import sys, torch\n{code}\n")
    reason = lab.judge("python demands.py").reason
    assert reason.startswith("The program demands CUDA (") and "\n" not in reason, reason


def reason_for(log, folder, gpus=1):
    log_file(folder, 0).write_text(log)
    return find_run_error(
        Run(Job([["python"]], ".", RunPlan(steps=2), gpus=gpus), folder, Ending("crashed", code=1), [])
    )


TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    step()\n'
DETAILS = "".join(f"detail {at}\n" for at in range(40))


@pytest.mark.parametrize("earlier", ["[rank0]:W a warning", "CUDA is not available"])
def test_an_earlier_remark_in_the_log_does_not_hide_the_exception(tmp_path, earlier):
    assert reason_for(f"{earlier}\n{TRACEBACK}ZeroDivisionError\n", tmp_path, gpus=0).endswith("ZeroDivisionError")


def test_a_log_of_one_line_is_part_of_the_headline(tmp_path):
    assert reason_for("No data in /data.\n", tmp_path).splitlines()[0].endswith("No data in /data.")


@pytest.mark.parametrize("prefix", ["", "[rank1]: "])
@pytest.mark.parametrize("after", [DETAILS, f"Exception ignored in atexit callback\n{TRACEBACK}OSError\n{DETAILS}"])
def test_a_long_exception_keeps_its_first_line_its_place_and_its_end(tmp_path, prefix, after):
    log = textwrap.indent(f"{DETAILS}{TRACEBACK}ValueError: the gist\n{after}", prefix)
    reason = reason_for(log, tmp_path)
    for phrase in ('train.py", line 9', "ValueError: the gist", "lines left out]", "detail 39"):
        assert phrase in reason
    assert len(reason.splitlines()) == 2 + 15


@pytest.mark.parametrize(
    ("error", "fewer_jobs"), [("torch.OutOfMemoryError: CUDA out of memory.", False), ("MemoryError", True)]
)
def test_fewer_jobs_are_advised_only_for_the_hosts_memory(tmp_path, error, fewer_jobs):
    reason = reason_for(f"{TRACEBACK}{error}\n", tmp_path)
    assert ("micro-batch" in reason, "--jobs" in reason) == (True, fewer_jobs)


def ended(folder, status="finished", **changes):
    return Run(Job([["x"]], ".", RunPlan(steps=1)), folder, Ending(status, code=2, changes=Changes(**changes)), [])


def test_a_refusal_is_the_reason_for_a_crash_and_otherwise_a_warning(tmp_path):
    refused = {"/data/out": "it is so"}
    reason = find_run_error(ended(tmp_path, "crashed", refused=refused))
    (warning,) = file_warnings(ended(tmp_path, refused=refused))
    for text in (reason, warning.message):
        assert "/data/out" in text and "`writable:`" in text


def test_a_crash_on_a_full_disk_names_the_disk(tmp_path):
    reason = find_run_error(ended(tmp_path, "crashed", full_disk="The scratch disk is full (/small)."))
    assert "code 2" in reason and reason.count("disk is full (/small)") == 1


def stack(*files):
    frames = (f'  File "{file}", line 7 in f' for file in files)
    return "\n".join(["Current thread 0x7f (most recent call first):", *frames])


LAUNCHER = stack("/env/site-packages/torch/distributed/run.py", "<frozen runpy>")
WAITING = stack("/env/site-packages/torch/autograd/graph.py", "/project/train.py")
HUNG = stack("/project/data.py", "/project/train.py")
IDLE = stack("/usr/lib/python3.11/threading.py")


@pytest.mark.parametrize("stacks", list(itertools.permutations([LAUNCHER, WAITING, HUNG])), ids=range(6))
def test_the_stack_that_is_nearest_to_the_programs_own_code(stacks):
    shown = excerpt("\n".join(["step 2", IDLE, *stacks]))
    assert [line[2:] for line in shown.splitlines()] == ["step 2", *HUNG.splitlines()]


def test_the_last_if_none_has_any_of_it():
    assert "run.py" in (shown := excerpt(f"{IDLE}\n{LAUNCHER}")) and "threading" not in shown


def test_what_started_a_fork_is_left_out():
    forked = stack("/project/data.py", "/project/train.py", forked_python.__file__, "/env/site-packages/torch/run.py")
    assert excerpt(forked) == excerpt(HUNG)
