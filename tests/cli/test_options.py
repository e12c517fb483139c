import pytest

from convcheck.cli.options import parse_program
from convcheck.core.errors import UsageError


def parse(command=("python", "a.py"), writable=None, timeout=None, max_loss_gap=None):
    return parse_program(list(command), writable, timeout, max_loss_gap)


def test_the_limit_on_the_loss_gap_is_a_fraction_or_a_percentage():
    assert [parse(max_loss_gap=x).max_loss_gap for x in ("0.05", "5%", "0", None)] == [0.05, 0.05, 0, None]


def test_a_command_may_be_quoted_as_one_argument():
    assert parse(["python a.py --name 'a b'"]).command == ["python", "a.py", "--name", "a b"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(({"max_loss_gap": x}, "--max-loss-gap") for x in ("-1", "nan", "%", "much", "5")),
        ({"timeout": "soon"}, "--timeout .* 'soon'"),
        ({"writable": [""]}, "--writable"),
        ({"command": [""]}, "empty"),
        ({"command": ["python a.py | tee log"]}, "shell"),
    ],
)
def test_a_bad_value_is_a_usage_error(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        parse(**arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"keep_fp32": ["train.py:9-3"]}, "--keep-fp32: .*9-3"),
        ({"keep_fp32": [" "]}, "--keep-fp32: .*empty"),
        ({"accept": ["precision-loss"]}, "--accept: .*CAUSE@PLACE"),
        ({"accept": ["precison-loss@head"]}, "Did you mean `precision-loss`"),
        ({"accept": ["curve@"]}, "empty"),
        ({"accept": ["not-checked@*"]}, "cannot be accepted"),
    ],
)
def test_a_bad_place_or_acceptance_is_a_usage_error(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        parse_program(["python", "a.py"], None, None, None, **arguments)
