from made_up import evidence, healthy, summary, the_finding

from convcheck.judge.checks.model import check_train_mode


def in_eval(*names, since=1, **options):
    run = healthy(**options)
    for record in run.since(since):
        record.eval_modules = list(names)
    return run


def test_healthy():
    assert summary(check_train_mode(evidence(healthy()))) == []


def test_a_module_that_is_left_in_eval_mode():
    said = list(check_train_mode(evidence(in_eval("norm", "drop", since=6))))
    assert summary(said) == [("mode", 6, "norm", "failure")]
    assert the_finding(said).expected == "train"


def test_a_module_that_the_reference_keeps_in_eval_mode():
    said = list(check_train_mode(evidence(in_eval("norm"), reference=in_eval("norm", "drop"))))
    assert summary(said) == [("mode", 1, "drop", "failure")]
    assert the_finding(said).expected == "eval"


def test_a_wrapper_may_change_the_names():
    assert summary(check_train_mode(evidence(in_eval("net.norm"), reference=in_eval("norm")))) == []


def test_two_models_may_give_a_module_the_same_name():
    assert summary(check_train_mode(evidence(in_eval("norm", "norm"), reference=in_eval("norm")))) == [
        ("mode", 1, "norm", "failure")
    ]


def test_a_skipped_step_says_nothing():
    assert summary(check_train_mode(evidence(in_eval("norm", since=6, skipped=[6])))) == [
        ("mode", 7, "norm", "failure")
    ]
