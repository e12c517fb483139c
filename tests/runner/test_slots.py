import threading

from convcheck.runner.slots import Slots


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
