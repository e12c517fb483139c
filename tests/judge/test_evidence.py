import pytest
from made_up import evidence, healthy

from convcheck.trace.events import Measurement


@pytest.mark.parametrize(
    ("name", "text"),
    [("0", "module 0 (Linear)"), ("net.2", "net.2 (GELU)"), ("7", "module 7"), ("head", "head")],
)
def test_a_numbered_module_is_named_with_its_class_where_the_trace_has_it(name, text):
    run = healthy()
    run.models[0].module_classes = {"0": "Linear", "net.2": "GELU"}
    assert evidence(run).module_text(name) == text


def test_the_observer_records_the_classes_of_numbered_modules(lab):
    (trace,) = lab.watch("python two_groups.py").ranks
    assert trace.models[0].module_classes["2"] == "Linear"


def test_a_check_gets_only_the_measurements_of_its_own_probe():
    own, other = (Measurement(probe=name, step=1, values={"head.weight": 2.0}) for name in ("own", "other"))
    assert evidence(healthy().with_probes(own, other)).measured("own") == [own]


def test_a_weight_with_no_name_is_described_by_its_shape():
    run = healthy()
    run.models[0].tensors["by hand.tensor2"] = run.tensor("head.bias")
    assert evidence(run).describe_unnamed_weights("of by hand.tensor2.") == "of weight tensor 2 (shape [256])."
