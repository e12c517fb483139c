"""When a release of torch drops a private name, only the features that need it are lost."""

import ast

import pytest
import torch
from chosen_experiments import only_experiments

from convcheck.judge.experiments.reruns import ProbeRerun
from convcheck.observe import private
from convcheck.observe.model import depends_on_mode

NOT_TORCHS = {"_exit", "_getframe", "_current_frames", "_make", "_hp_mapping"}


def without(tmp_path, *names):
    """Returns environment variables under which each Python loses these names once it has imported torch."""
    (tmp_path / "sitecustomize.py").write_text(
        "import importlib.machinery, sys\n"
        "class Finder:\n"
        "    def find_spec(self, name, path=None, target=None):\n"
        "        if name == 'torch':\n"
        "            spec = importlib.machinery.PathFinder.find_spec(name)\n"
        "            load = spec.loader.exec_module\n"
        "            def load_less(torch):\n"
        "                load(torch)\n"
        "                import torch._dynamo, torchvision\n"  # torch itself still uses some of them, on import
        f"                del {', '.join(names)}\n"
        "            spec.loader.exec_module = load_less\n"
        "            return spec\n"
        "sys.meta_path.insert(1, Finder())\n"
    )
    return {"PYTHONPATH": str(tmp_path)}


@pytest.fixture
def remove(monkeypatch):
    """Removes an attribute from this process's torch."""
    private.find_missing.cache_clear()
    yield monkeypatch.delattr
    private.find_missing.cache_clear()


def test_this_torch_has_every_listed_name():
    assert private.list_lost_features() == []


def test_every_private_attribute_that_the_observer_reads_is_listed(repository):
    trees = [ast.parse(path.read_text()) for path in (repository / "convcheck" / "observe").rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    # An ATen operator that is missing is simply never called.
    read = {x.attr for x in attributes if x.attr[0] == "_" != x.attr[1] and not ast.unparse(x.value).endswith("aten")}
    listed = {part for need in private.NEEDS.values() for x in need.names for part in x.replace(":", ".").split(".")}
    assert "_local_tensor" in read
    assert read - own - listed - NOT_TORCHS == set()


def test_without_the_layer_classes_any_layer_may_depend_on_the_mode(remove):
    layers = torch.nn.Dropout(), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2)
    remove(torch.nn.modules.dropout, "_DropoutNd")
    assert list(map(depends_on_mode, layers)) == [None] * 3
    assert [x.split()[0] for x in private.list_lost_features()] == ["torch.nn.modules.dropout._DropoutNd"]


def find_not_checked(result, name):
    return [x.check for x in result.not_checked if x.reason == f"this torch has no {name}"]


@only_experiments()
def test_the_verdict_stands_and_the_rest_is_listed_as_not_checked(lab, tmp_path):
    kernels = "torch._C._dispatch_keyset_full_after"
    result = lab.mlp("fp16", env=without(tmp_path, kernels, "torch.nn.modules.batchnorm._NormBase"))
    assert (result.cause, result.reason) == (None, None)
    assert find_not_checked(result, kernels) == ["precision", "gradient-underflow"]


@pytest.mark.slow
def test_a_failure_stands_without_the_probes_that_would_explain_it(lab, tmp_path):
    nodes = "torch._C._current_autograd_node"
    result = lab.mlp("fp16 bad_log", env=without(tmp_path, nodes))
    assert (result.cause, result.reason) == ("non-finite", None)
    assert find_not_checked(result, nodes) == ["origin of the inf or NaN", "precision-loss", "loss-gap"]


@only_experiments(ProbeRerun)
def test_a_probe_gives_up_alone(lab):
    name = "torch.utils._python_dispatch._disable_current_modes"
    result = lab.mlp(f"bf16 at=1 'do=del {name}'")
    assert (result.cause, result.reason, find_not_checked(result, name)) == (None, None, ["kernel-mismatch"])


@pytest.mark.slow
def test_doctor_names_what_is_missing(cli, tmp_path):
    done = cli("doctor", env=without(tmp_path, "torch._C._current_autograd_node"))
    assert done.returncode == 0
    assert "torch._C._current_autograd_node is gone" in done.stdout
