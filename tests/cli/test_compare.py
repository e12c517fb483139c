import json
import shlex

from junitparser import JUnitXml
from made_up_logs import after, falling, write_csv


def results(folder):
    return json.loads((folder / "convcheck-out" / "results.json").read_text())["suites"][0]["cases"]


def test_logs_are_judged_without_torch_and_reported_with_plots(cli, tmp_path):
    write_csv(tmp_path / "good.csv", falling())
    bad = write_csv(tmp_path / "<b> bad.csv", after(1200, falling(), float("nan")))
    (tmp_path / "prose.txt").write_text("nothing here\n")
    done = cli("compare", "good.csv", bad.name, "prose.txt", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 1 and "non-finite at step 1200" in done.stdout and "'loss' as" in done.stdout
    assert " torch\n" not in done.stdout and " numpy\n" in done.stdout
    cases, out = results(tmp_path), tmp_path / "convcheck-out"
    assert [x["outcome"] for x in cases] == ["passed", "failed", "error"]
    assert shlex.split(cases[1]["reproduce"]) == ["convcheck", "compare", bad.name]
    assert JUnitXml.fromfile(out / "junit.xml").failures == 1 and (out / cases[1]["folder"] / "plot.png").exists()
    page = (out / "report.html").read_text()
    assert '<path class="measured"' in page and "<b> bad" not in page

    bad.unlink()
    assert cli("report").returncode == 0 and (out / "report.html").read_text() == page
    assert cli("compare", "prose.txt").returncode == 3 and not list(out.rglob("*.png"))
    for words in (["missing.csv"], ["good.csv", "--reference", "prose.txt"], ["good.csv", "--pattern", "("]):
        done = cli("compare", *words)
        assert done.returncode == 2 and not (out / "junit.xml").exists()
