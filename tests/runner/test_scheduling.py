"""The order of waiting jobs, and the sharing of GPUs, with a made-up executor."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from convcheck.runner.job import Ending, Job
from convcheck.runner.scheduling import SharingExecutor, Slots
from convcheck.trace.run_plan import RunPlan
from convcheck.trace.usage import GpuMemory

SMALL = ("finished", GpuMemory(0.06, 0.02))


class Scripted:
    slots = 8

    def __init__(self, *runs):
        self.runs, self.shares = list(runs), []
        self.go = threading.Event()
        self.go.set()

    def run(self, job, folder):
        self.shares.append(round(job.gpu_share, 4))
        self.go.wait()
        status, memory = self.runs.pop(0)
        folder.mkdir(exist_ok=True)
        assert list(folder.iterdir()) == []  # a run that is retried finds nothing of what it left
        job.run_plan.save(folder)
        if memory:
            memory.save(folder)
        return Ending(status)


def job(group="suite", gpus=1):
    return Job([], ".", RunPlan(2), gpus=gpus, group=group)


def run_all(tmp_path, inner, *jobs):
    sharing = SharingExecutor(inner, gpus=1)
    return [sharing.run(x, tmp_path / str(at)).status for at, x in enumerate(jobs)]


@pytest.mark.parametrize(
    ("runs", "shares"),
    [
        ([SMALL, SMALL], [1, 0.1]),
        ([("finished", GpuMemory(0.3, 0.1)), SMALL], [1, 0.5]),
        ([("finished", GpuMemory(0.31, 0.1)), SMALL], [1, 1]),
        ([("crashed", GpuMemory(0.01, 0.01)), SMALL, SMALL], [1, 1, 0.1]),
        ([("finished", None), SMALL], [1, 1]),
        # A run that shared tells its own peak. What else was on the card then is no part of it.
        ([SMALL, ("finished", GpuMemory(0.14, 0.7)), SMALL], [1, 0.1, 0.2]),
    ],
)
def test_a_run_gets_what_those_before_it_took(tmp_path, runs, shares):
    inner = Scripted(*runs)
    run_all(tmp_path, inner, *[job()] * len(runs))
    assert inner.shares == shares


def test_another_suite_and_several_ranks_get_whole_gpus(tmp_path):
    inner = Scripted(SMALL, SMALL, SMALL)
    run_all(tmp_path, inner, job(), job("other"), job(gpus=2))
    assert inner.shares == [1, 1, 1]


@pytest.mark.parametrize("upset", [("crashed", None), ("timeout", None), ("finished", GpuMemory(0.06, 0.9, refused=1))])
def test_a_run_that_a_neighbour_may_have_upset_is_retried_alone(tmp_path, upset):
    inner = Scripted(SMALL, upset, ("finished", GpuMemory(0.22, 0.02)), SMALL)
    assert run_all(tmp_path, inner, job(), job(), job()) == ["finished"] * 3
    assert inner.shares == [1, 0.1, 1, 0.3]


def test_a_crash_alone_stands(tmp_path):
    assert run_all(tmp_path, Scripted(SMALL, ("crashed", None), ("crashed", None)), job(), job())[1] == "crashed"


def test_runs_wait_for_a_first_one_on_each_gpu(tmp_path, cli):
    inner = Scripted(*[SMALL] * 6)
    inner.go.clear()
    sharing = SharingExecutor(inner, gpus=2)
    with ThreadPoolExecutor(6) as pool:
        for at in range(6):
            pool.submit(sharing.run, job(), tmp_path / str(at))
        cli.until(lambda: len(inner.shares) == 2 and len(sharing._changed._waiters) == 4)
        inner.go.set()
    assert inner.shares == [1, 1, 0.1, 0.1, 0.1, 0.1]


def test_jobs_get_gpus_of_their_own():
    slots = Slots(4, ["3", "5", "7"])
    with slots.take(1, 2, 1) as first, slots.take(1, 1, 1) as second:
        assert (first, second) == (["3", "5"], ["7"])


def test_the_longest_waiting_job_starts_first(cli):
    slots, started = Slots(1, []), []

    def job(cost):
        with slots.take(1, 0, cost):
            started.append(cost)

    threads = [threading.Thread(target=job, args=(cost,)) for cost in (2, 9, 5)]
    with slots.take(1, 0, 1):
        for thread in threads:
            thread.start()
        cli.until(lambda: len(slots._waiting) == 3)
    for thread in threads:
        thread.join()
    assert started == [9, 5, 2]


def test_small_jobs_spread_over_the_gpus_and_a_whole_one_waits_for_them(cli):
    slots, got = Slots(8, ["0", "1"]), []

    def whole():
        with slots.take(1, 2, 1) as gpus:
            got.append(gpus)

    thread = threading.Thread(target=whole)
    with slots.take(1, 1, 1, 0.3) as a, slots.take(1, 1, 1, 0.1) as b, slots.take(1, 1, 1, 0.7) as c:
        assert (a, b, c) == (["0"], ["1"], ["1"])
        thread.start()
        cli.until(lambda: slots._waiting)
        assert got == []
    thread.join()
    assert got == [["0", "1"]]
