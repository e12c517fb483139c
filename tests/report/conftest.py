"""One real run, made-up evidence for what no short run shows, and hostile results for hypothesis."""

import json
import os
import shutil
from dataclasses import dataclass, field, replace
from html.parser import HTMLParser
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from hypothesis import strategies as st

import convcheck
from convcheck.baseline.model import Baseline, Spread
from convcheck.core.files import locked
from convcheck.core.findings import Finding, NotChecked
from convcheck.core.formats import TWIN_FORMATS
from convcheck.core.results import OUTCOMES, CaseResult, Note, NoteKind, Results, SuiteResult
from convcheck.judge.evidence import Evidence
from convcheck.report.results_json import read_results
from convcheck.suite.selection import load_suites
from convcheck.trace.events import Step
from convcheck.trace.reader import Trace
from convcheck.trace.signals import signals_of

ROOT = Path(__file__).parents[2]
HOSTILE = "<img src=x id=planted> $\\oops$ 模型 & [red]"


@pytest.fixture(autouse=True)
def _no_ci_settings(monkeypatch):
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def hostile():
    return HOSTILE


@pytest.fixture(scope="session")
def real_run(tmp_path_factory):
    """Its output folder, which is trained once for all xdist workers and must not be changed."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "report-run"
    with locked(folder):
        if not (folder / "out" / "report.html").exists():
            (smoke,) = load_suites([ROOT / "suites" / "smoke.yaml"])
            recipe = smoke.path.read_text().partition("\nrecipe:")[2].partition("\ncases:")[0]
            cases = [
                {"name": "healthy", "precision": "fp16", "initial_scale": 2**20},
                {"name": HOSTILE, "precision": "fp16", "loss_scale": 128, "plant": {"lose_state_at": 12}},
                {"name": "tf32", "precision": "tf32"},
            ]
            (folder / "demo.yaml").write_text(
                f"name: demo\nsteps: {smoke.steps}\nbaseline: {json.dumps(str(ROOT / 'baselines' / 'smoke.json'))}\n"
                f"recipe:{recipe}\ncases: {json.dumps(cases)}\n"
            )
            convcheck.run(folder / "demo.yaml", out=folder / "out", device="cpu")
    outcomes = [case.outcome for case in read_results(folder / "out").cases]
    assert outcomes == ["passed", "failed", "skipped"], (folder / "out" / "summary.md").read_text()
    return folder / "out"


@pytest.fixture
def out(real_run, tmp_path):
    """A copy of the real run's folder."""
    return shutil.copytree(real_run, tmp_path / "out")


def _trace(steps, tensors):
    norms = dict.fromkeys(tensors, 1.0)
    first = Step(step=1, gradients=norms, updates=norms)
    return Trace(records=[replace(first, step=x, loss=1 + 1 / x) for x in range(1, steps + 1)])


@pytest.fixture(scope="session")
def made_up():
    """Makes the evidence of a case that equals its reference, but for `changes`: the fields to set, by step."""

    def make(changes=None, steps=20, tensors=("body.weight", "head.weight"), taken=None, metrics=None, probes=()):
        reference = replace(_trace(steps, tensors), metrics=metrics or {})
        signals = signals_of([reference], steps)
        spreads = {name: Spread(0 * series, 0 * series + 0.005) for name, series in signals.items()}
        baseline = Baseline("made_up", {}, {}, reference, signals, dict.fromkeys(TWIN_FORMATS, spreads), 5)
        changes = changes or {}
        records = [replace(x, **changes[x.step]) if x.step in changes else x for x in reference.records[:taken]]
        return Evidence([replace(reference, records=records, probes=list(probes))], baseline, "fp16")

    return make


@pytest.fixture(scope="session")
def any_text():
    pieces = [
        *("<script>alert(1)</script>", "</pre></details>", "<!--", "]]>", "&amp;", "&#10;", '"', "'", "{{ 7 * 7 }}"),
        *("```", "~~~", "|", "\\", "**x**", "_x_", "[x](y)", "![x](y)", "# ", "- ", "@x", "http://x.y", "www.x.y"),
        *("[[ATTACHMENT|x]]", "[red]", ":smile:", "::error::x", "##[error]", "$x^$", "\x1b[31m", "\x9b", "\u202e"),
        *("\n", "\r", "\t", "\0", "\x85", "\ud800", "\uffff", " "),
    ]
    return st.lists(st.sampled_from(pieces) | st.text(max_size=4), min_size=1, max_size=4).map("".join)


@pytest.fixture(scope="session")
def any_results(any_text):
    def few(items):
        return st.lists(items, max_size=2)

    maybe, seconds = st.none() | any_text, st.floats(0, 1e6)
    facts = st.dictionaries(any_text, any_text, max_size=1)
    severity = st.sampled_from(["failure", "warning"])
    step = st.none() | st.integers(1, 99)
    findings = st.builds(Finding, any_text, step, maybe, any_text, severity, source=maybe, source_text=maybe)
    cases = st.builds(
        CaseResult,
        any_text,
        st.sampled_from(OUTCOMES),
        seconds,
        findings=few(findings),
        reason=maybe,
        not_checked=few(st.builds(NotChecked, any_text, any_text)),
        expect=maybe,
        ran_as=any_text,
        band_used=st.none() | st.floats(0, allow_infinity=True),
        environment=facts,
        reproduce=any_text,
        precision=st.sampled_from(["", "fp32", "bf16", "fp16"]),
        force_amp=st.booleans(),
        command=any_text,
        checks=few(any_text),
        loss_gap=st.none() | st.floats(),
    )
    cases = st.builds(CaseResult.with_notes, cases, few(st.builds(Note, st.sampled_from(get_args(NoteKind)), any_text)))
    suites = st.builds(
        SuiteResult, any_text, any_text, few(cases), facts, baseline_problem=maybe, fresh_baseline=st.booleans()
    )
    return st.builds(
        Results,
        st.lists(suites, min_size=1, max_size=2),
        seconds=seconds,
        device=any_text,
        interrupted=st.booleans(),
        problems=few(any_text),
    )


@dataclass
class Element:
    tag: str
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def text(self):
        return "".join(x if isinstance(x, str) else x.text for x in self.children if self.tag != "style")

    def all(self, tag=None, of_class=None):
        found = []
        for child in (x for x in self.children if isinstance(x, Element)):
            if tag in (None, child.tag) and of_class in (None, *child.attributes.get("class", "").split()):
                found.append(child)
            found += child.all(tag, of_class)
        return found


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("", {})]

    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(element := Element(tag, dict(attributes)))
        if tag != "meta":
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


@pytest.fixture(scope="session")
def parse_html():
    """Fails on a page whose tags do not pair up."""

    def parse(page):
        parser = _Parser()
        parser.feed(page)
        (root,) = parser.open
        return root

    return parse


@pytest.fixture(scope="session")
def any_series():
    value = st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from([np.nan, 0.0, 1.0, 1 + 1e-15])
    return st.lists(value, min_size=1, max_size=6).map(np.array)
