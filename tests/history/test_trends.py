import re
from dataclasses import replace

from made_up_nights import GREEN, RED, recorded

from convcheck.history.trends import collect_case_histories, find_trend_warnings


def course(*entries):
    return collect_case_histories(recorded(*entries))[0]


def warned(*entries):
    return " ".join(find_trend_warnings(course(*entries)))


def test_a_red_case_has_its_first_red_night_and_what_changed_then():
    first = replace(RED, environment={"torch": "2.12", "driver": "580"})
    since = course(GREEN, GREEN, first, replace(GREEN, outcome="skipped"), replace(first, commit="ccc")).red_since
    assert re.findall(r"2026-03-\d+|\d nights", since) == ["2026-03-03", "2 nights", "2026-03-02"]
    assert re.findall(r"\w+ [\w.]+ -> [\w.]*\w", since) == [
        "commit aaa -> bbb",
        "torch 2.11 -> 2.12",
        "driver 570 -> 580",
    ]
    assert "never passed" in course(RED).red_since
    assert "No change" in course(GREEN, replace(RED, commit="aaa")).red_since
    assert course(RED, GREEN).red_since is None


def test_flips_are_more_than_a_break_and_its_fix():
    assert not warned(GREEN, RED, GREEN)
    assert "3 times" in warned(GREEN, RED, GREEN, RED)
    assert "no recorded change" in warned(GREEN, replace(RED, commit="aaa"), GREEN)


def test_band_use_that_creeps_is_told_from_noise_and_from_a_new_baseline():
    def using(*shares):
        return [replace(GREEN, band_used=x) for x in shares]

    assert "from 35% to 55%" in warned(*using(0.3, 0.35, 0.4, 0.5, 0.55, 0.6))
    assert not warned(*using(0.3, 0.32, 0.34, 0.36, 0.38, 0.4))
    assert not warned(*using(0.3, 0.6, 0.3, 0.6, 0.3, 0.6))
    assert not warned(*using(0.3, 0.3, 0.3), *(replace(x, baseline="new") for x in using(0.6, 0.6, 0.6)))


def test_time_and_memory_are_held_to_their_own_past_on_the_same_hardware():
    def taking(*seconds):
        return [replace(GREEN, step_seconds=x) for x in seconds]

    calm = taking(0.1, 0.101, 0.099, 0.1, 0.102)
    assert "Step time is 120 ms" in warned(*calm, *taking(0.12))
    assert not warned(*calm, *taking(0.108))
    assert not warned(*calm[1:], *taking(0.2))
    assert not warned(*taking(0.1, 0.12, 0.09, 0.11, 0.08, 0.14))
    assert not warned(*calm, replace(GREEN, step_seconds=0.2, hardware="other"))
    assert "Step time" in warned(*calm, *taking(*(0.1 + 0.004 * x for x in range(12))))
    assert "Peak memory" in warned(*calm, replace(GREEN, memory=1.1 * 2**30))
