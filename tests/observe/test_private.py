"""A private name of torch's that has gone costs only what needs it."""

import re

import pytest

from convcheck.observe import private


def without(tmp_path, *names):
    """Variables under which each Python loses these names as soon as it has imported torch."""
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


def test_this_torch_has_them_all():
    assert private.list_lost_features() == []


def test_every_private_name_that_the_observer_uses_is_listed(repository):
    listed = " ".join(name.replace(":", ".") for need in private.NEEDS.values() for name in need.names)
    used = set()
    for folder in ("observe",):
        for path in (repository / "convcheck" / folder).rglob("*.py"):
            code = re.sub(r'"[^"\n]*"', "", path.read_text())
            used |= set(re.findall(r"\btorch(?:\.\w+)*?\._(?!_)\w+(?:\.\w+)*", code))
    assert len(used) > 10
    assert sorted(name for name in used if name not in listed and not name.startswith("torch.ops.")) == []


@pytest.mark.parametrize(
    ("name", "words", "cause", "unchecked"),
    [
        pytest.param(
            *("torch._C._current_autograd_node", "fp16 bad_log", "non-finite"),
            ["origin of the inf or NaN", "precision-loss", "loss-gap"],
            marks=pytest.mark.slow,
        ),
        ("torch.utils._python_dispatch._disable_current_modes", "bf16", None, ["kernel-mismatch"]),
        ("torch._C._dispatch_keyset_full_after", "fp16", None, ["precision", "gradient-underflow"]),
    ],
)
def test_the_verdict_stands_and_the_rest_is_not_checked(lab, tmp_path, name, words, cause, unchecked):
    result = lab.mlp(words, env=without(tmp_path, name))
    assert (result.cause, result.reason) == (cause, None)
    assert [x.check for x in result.not_checked if x.reason == f"this torch has no {name}"] == unchecked


def test_doctor_names_it(cli, tmp_path):
    done = cli("doctor", env=without(tmp_path, "torch._C._current_autograd_node"))
    assert done.returncode == 0
    assert "torch._C._current_autograd_node is gone, so the operator that made an inf or NaN" in done.stdout
