"""report.html, as a browser builds and lays it out."""

import json
import os
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.slow
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
# The page allows no scripts, so another page holds it in frames of two widths and measures it.
MEASURING = """<!doctype html><meta charset="utf-8"><pre></pre><script>
const page = %s, found = {};
for (const width of [360, 1280]) {
  const frame = Object.assign(document.createElement("iframe"), {width, height: 800, srcdoc: page});
  frame.onload = () => {
    const root = frame.contentDocument.documentElement;
    root.querySelectorAll("details").forEach(card => card.open = true);
    const widths = query => [...root.querySelectorAll(query)].map(x => x.getBoundingClientRect().width);
    const overflow = root.scrollWidth - root.clientWidth;
    found[width] = {overflow, curves: widths("path.measured"), maps: widths(".layer svg")};
    document.querySelector("pre").textContent = JSON.stringify(found);
  };
  document.body.append(frame);
}
</script>"""


@pytest.fixture
def load(tmp_path, parse_html):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None and "CI" not in os.environ:
        pytest.skip("Chromium is not on PATH")
    assert chromium, "CI must install Chromium"

    def dom(page):
        own = [f"--user-data-dir={tmp_path / 'profile'}"]
        if os.geteuid() == 0:
            own.append("--no-sandbox")
        done = subprocess.run([chromium, *FLAGS, *own, "--dump-dom", page.as_uri()], capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return parse_html(done.stdout.decode())

    return dom


def test_the_charts_are_there_and_a_hostile_name_is_only_text(load, real_run, hostile):
    root = load(real_run / "report.html")
    assert not root.all("img")
    assert "planted" not in [x.attributes.get("id") for x in root.all()]
    failure = root.all("details", "case")[0]
    assert hostile in failure.all("summary")[0].text
    loss = failure.all("figure", "chart")[0]
    assert all(loss.all("path", shape) for shape in ("band", "reference", "measured"))
    assert loss.all("circle", "departure") and failure.all("line", "cursor")
    assert failure.all("path", "level3")


def test_it_fits_a_phone_and_a_desktop(load, real_run, tmp_path):
    page = json.dumps((real_run / "report.html").read_text(encoding="utf-8")).replace("<", "\\u003c")
    (tmp_path / "measuring.html").write_text(MEASURING % page)
    found = json.loads(load(tmp_path / "measuring.html").all("pre")[0].text)
    assert set(found) == {"360", "1280"}
    for measured in found.values():
        assert measured["overflow"] == 0
        assert min(measured["curves"]) > 100
        assert min(measured["maps"]) > 40
