"""The text of the suite that `init` writes. tests/cli/test_init.py has the real runs."""

from convcheck.api.first_look import Program
from convcheck.api.init import Draft, render_suite
from convcheck.suite.load import load


def test_every_option_reaches_the_suite_whatever_characters_it_has(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = Program(["python", "my train.py", "--note", "a: #b"], ["cache, old", "null"], 90, 20, 2)
    draft = Draft(program, ["Two\nlines."], 12, "fp32", ["bf16"], ["timm"], False)
    path = tmp_path / "checks" / "convcheck.yaml"
    path.parent.mkdir()
    path.write_text(render_suite(draft, path))
    suite = load(path)
    assert (suite.name, suite.steps, suite.file.preload, suite.file.max_loss_gap) == ("checks", 12, ["timm"], 20)
    assert [(case.precision, case.force_amp) for case in suite.cases] == [("fp32", False), ("bf16", True)]
    for case in (suite.reference, *suite.cases):
        assert (case.command, case.writable, case.timeout, case.cwd) == (program.command, program.writable, 90, "..")
        assert case.gpus == 2


def written(tmp_path, draft):
    path = tmp_path / "convcheck.yaml"
    path.write_text(render_suite(draft, path))
    return load(path)


def test_a_given_reference_is_not_the_command_of_any_case(tmp_path):
    program = Program(["python", "b.py"], reference=["env", "A=1 2", "python", "a.py"])
    suite = written(tmp_path, Draft(program, [], 12, "fp32", ["bf16"], None, False, must_learn=False))
    assert (suite.reference.command, suite.file.must_learn) == (program.reference, False)
    assert [case.command for case in suite.cases] == [program.command] * 2


def test_places_reach_the_half_precision_cases_and_never_the_reference(tmp_path):
    program = Program(["python", "a.py"], keep_fp32=["*.wo", "2", "a.py:3-5"], accept=["precision-loss@a.py:9"])
    suite = written(tmp_path, Draft(program, [], 12, "fp32", ["bf16"], None, False))
    cases = [suite.reference, program.make_suite(12, []).reference, *suite.cases]
    assert [(x.keep_fp32, x.accept) for x in cases] == [([], [])] * 3 + [(program.keep_fp32, program.accept)]
    assert program.flags[-4:] == ["--keep-fp32", "a.py:3-5", "--accept", "precision-loss@a.py:9"]
