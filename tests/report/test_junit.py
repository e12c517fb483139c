import re
from pathlib import Path
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from convcheck.core.ci_commands import escape_ci_commands
from convcheck.core.findings import found
from convcheck.core.results import CaseResult, Results, SuiteResult
from convcheck.report import junit, text
from convcheck.report.results_json import read_results

# What Jenkins's schema lets each element have: required attributes, further attributes, and children.
VERDICT = (set(), {"type", "message"}, set())
RULES = {
    "testsuites": (set(), {"name", "time", "tests", "failures", "errors"}, {"testsuite"}),
    "testsuite": (
        {"name", "tests", "failures", "errors"},
        {"time", "skipped", "timestamp", "file"},
        {"properties", "testcase"},
    ),
    "properties": (set(), set(), {"property"}),
    "property": ({"name", "value"}, set(), set()),
    "testcase": ({"name"}, {"time", "classname"}, {"failure", "error", "skipped", "system-out"}),
    "system-out": (set(), set(), set()),
    **dict.fromkeys(("failure", "error", "skipped"), VERDICT),
}
TAGS = {"passed": [], "failed": ["failure"], "error": ["error"], "skipped": ["skipped"]}


def valid(xml):
    root = ElementTree.fromstring(xml)
    assert root.tag == "testsuites"
    for element in root.iter():
        required, further, children = RULES[element.tag]
        assert required <= set(element.attrib) <= required | further
        assert {child.tag for child in element} <= children
        assert re.fullmatch(r"\d+\.\d{3}", element.get("time", "0.000"))
    return root


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.data())
def test_any_results_make_valid_xml_with_the_same_names_and_counts(any_results, data):
    results = data.draw(any_results)
    root = valid(junit.render(results, Path("out")))
    assert [x.get("name") for x in root] == [text.one_line(suite.name) for suite in results.suites]
    for element, cases in [(root, results.cases), *zip(root, (x.cases for x in results.suites), strict=True)]:
        outcomes = [case.outcome for case in cases]
        counts = [int(element.get(key)) for key in ("tests", "failures", "errors")]
        assert counts == [len(cases), outcomes.count("failed"), outcomes.count("error")]
    for element, case in zip(root.iter("testcase"), results.cases, strict=True):
        assert element.get("name") == text.one_line(case.name)
        verdicts = [x for x in element if x.tag != "system-out"]
        assert [x.tag for x in verdicts] == TAGS[case.outcome]
        for verdict in verdicts:
            assert verdict.get("message", "").startswith(escape_ci_commands(text.headline(case)))
            # It follows the case's name, and `::` is a command only at the start of a line.
            assert escape_ci_commands(f"name {text.headline(case)}").removeprefix("name").strip() in verdict.text
    assert "[[ATTACHMENT|" not in "".join(x.text for x in root.iter("system-out"))


def test_only_the_failed_case_attaches_a_plot(real_run):
    root = valid((real_run / "junit.xml").read_bytes())
    lines = [(case, line) for case in root.iter("testcase") for line in case.findtext("system-out", "").split("\n")]
    ((case, line),) = [(case, line) for case, line in lines if "ATTACHMENT" in line]
    assert case.find("failure") is not None
    assert Path(re.fullmatch(r"\[\[ATTACHMENT\|(.*)\]\]", line)[1]).read_bytes().startswith(b"\x89PNG")


def test_a_plot_in_the_workspace_is_attached_by_a_relative_path(out, monkeypatch):
    monkeypatch.chdir(out.parent)
    assert b"[[ATTACHMENT|out/runs/demo/" in junit.render(read_results(out), out)


def test_an_expected_failure_passes_and_stays_listed(tmp_path):
    underflow = found("gradient-underflow", 1, None, "Seen.", None)
    known = CaseResult("known", "passed", findings=[underflow], expect="gradient-underflow")
    case = valid(junit.render(Results([SuiteResult("s", "s.yaml", [known])]), tmp_path)).find(".//testcase")
    assert [x.tag for x in case] == ["system-out"]
    assert "gradient-underflow at step 1, as expected" in case[0].text
