import pytest
import typer

from convcheck.cli.app import app
from convcheck.core.findings import NotChecked, found
from convcheck.core.results import CaseResult, Note
from convcheck.suite.advice import without_suite_advice
from convcheck.suite.schema import Case, SuiteFile


@pytest.mark.parametrize(
    ("for_suite", "for_check"),
    [
        (
            "It timed out at 1.5 s. Raise `timeout:` or `max_loss_gap:`.",
            "It timed out at 1.5 s. Raise --timeout or --max-loss-gap.",
        ),
        ("Clip alike. If not, declare `intended: [clipping]`. Or stop.", "Clip alike. Or stop."),
        ("It is shared. In a suite, refresh the baseline.", "It is shared."),
        ("It failed.\nSet `must_learn: false`.\nEnd of log:", "It failed.\nEnd of log:"),
        ("`preload:` is not used.", ""),
    ],
)
def test_a_key_becomes_its_flag_or_its_sentence_is_dropped(for_suite, for_check):
    assert without_suite_advice(for_suite) == for_check


@pytest.mark.parametrize("text", ["End of log:\n  Bad. Set `env: x`. Or `steps:`.", "See suite/train.py and `lr: 3`."])
def test_the_programs_own_text_is_kept(text):
    assert without_suite_advice(text) == text


@pytest.mark.parametrize("command", ["check", "init"])
def test_whatever_key_a_message_names_only_an_existing_flag_is_advised(command):
    flags = {flag for option in typer.main.get_command(app).commands[command].params for flag in option.opts}
    advised = {without_suite_advice(f"`{key}:`") for key in (*SuiteFile.model_fields, *Case.model_fields)} - {""}
    assert "--gpus" in advised and advised <= flags


def test_every_message_of_a_result_is_reworded():
    advice = "Raise `steps:`."
    finding = found("curve", 1, None, "It differs.", advice)
    result = CaseResult("x", "error", reason=advice, findings=[finding], not_checked=[NotChecked("curve", advice)])
    result = result.with_notes([Note("intent", "Remove `intended: [data]`."), Note("scale", advice)])
    reworded = result.with_text(without_suite_advice)
    assert "`" not in repr(reworded) and reworded.notes_of("scale") == reworded.notes == ["Raise --steps."]
