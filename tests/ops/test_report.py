"""`restpoint report`: what the page says, and how a browser shows it."""

import json
import math
import re
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import restpoint
from restpoint._ops.ls import RunListing
from restpoint._ops.report.chart import chart
from restpoint._ops.report.curves import BUCKETS, Scale, reduce_curve
from restpoint._ops.report.facts import RunFacts, Series
from support.browser import chromium
from support.cli import cli
from support.files import flip_bit, read_files
from support.runs import write_scored_run

MARKUP = """<img src=x onerror="document.title='ran'">'"&amp;"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append(SimpleNamespace(tag=tag, attributes=dict(attributes), texts=[]))
        if tag != "meta":
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        for element in self._open:
            element.texts.append(data)

    def texts(self, tag, kind=None):
        found = (e for e in self.elements if e.tag == tag and kind in (None, e.attributes.get("class")))
        return [element.texts for element in found]

    def row(self, name):
        return next(row for row in self.texts("tr") if row[0] == name)


def report(run, *flags):
    file = run.parent / "page.html"
    assert cli("report", run, "--output", file, *flags).code == 0
    return Page(file.read_text())


@pytest.fixture
def resumed(tmp_path):
    keep = restpoint.Keep(last=2, lowest={"loss": 1})
    write_scored_run(tmp_path / "run", 30, keep=keep)
    return write_scored_run(tmp_path / "run", 50, keep=keep)


@pytest.fixture
def hostile(tmp_path):
    model = torch.nn.ModuleDict({"</td><script>alert(1)</script>": torch.nn.Linear(1, 1)})
    with restpoint.Run(tmp_path / MARKUP, {"model": model}, every=1, progress=False) as run:
        for step in run.steps(2):
            run.log({MARKUP: step, "</title></svg>loss": step})
    return tmp_path / MARKUP


def test_it_marks_checkpoints_best_ones_and_resumes(resumed):
    page = report(resumed)
    assert ["checkpoint-20: 0.5000 (lowest)"] in page.texts("path", "best")
    assert ["checkpoint-40: 2.5000"] in page.texts("circle", "checkpoint")
    assert ["Resumed from step 30"] in page.texts("line", "resume")


def test_it_says_what_is_kept_and_why_with_sizes_and_times(resumed):
    page = report(resumed)
    _, _, step, loss, size, stall, write, reason = page.row("checkpoint-20")
    assert (step, loss, reason) == ("20", "0.5000", "lowest loss")
    assert size.endswith("kB")
    assert stall.endswith("s")
    assert write.endswith("s")
    assert page.row("checkpoint-40")[-1] == "one of the last 2"


def test_it_shows_how_far_each_module_moved(resumed):
    page = report(resumed)
    assert [row[0] for row in page.texts("tr") if row[0] in ("fast", "slow", "frozen")] == ["fast", "slow", "frozen"]
    assert page.row("fast")[2] == "0.3000"
    assert page.row("frozen")[-1] == "unchanged"
    assert ["Not measured: --quick reads no weights."] in report(resumed, "--quick").texts("p")


def test_it_changes_nothing_in_the_run_and_writes_beside_the_caller(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = read_files(run)
    assert cli("report", run, "--json").json["location"] == str(tmp_path / f"{run.name}-report.html")
    assert cli("report", run, "--output", run / "metrics.jsonl").code == 2
    assert read_files(run) == before


def test_damage_is_shown_and_the_rest_is_still_reported(run):
    flip_bit(run / "checkpoint-10/model.safetensors")
    (run / "checkpoint-20/restpoint.json").write_text("{")
    page = report(run)
    assert "is not valid JSON" in page.row("checkpoint-20")[-1]
    assert any("fails its checksum" in texts[0] for texts in page.texts("p"))
    assert page.texts("polyline")


def test_a_run_with_nothing_saved_or_logged_and_another_tools_run(tmp_path):
    write_scored_run(tmp_path / "empty", 0)
    assert ["Nothing was logged."] in report(tmp_path / "empty").texts("p")
    (tmp_path / "theirs").mkdir()
    for step in (1, 2):
        torch.save({"model": {"a.w": torch.ones(2) * step}, "global_step": step}, tmp_path / f"theirs/step_{step}.pt")
    assert report(tmp_path / "theirs").row("a")[-1] == "100%"


def test_names_stay_text_and_nothing_is_fetched(hostile):
    page = report(hostile)
    assert page.texts("h1") == [[MARKUP]]
    assert [MARKUP] in page.texts("h3")
    assert page.row("</td><script>alert(1)</script>")
    assert len(page.texts("script")) == 1
    assert not [name for e in page.elements for name in e.attributes if name in ("src", "href") or name[:2] == "on"]


def test_a_million_steps_keep_their_spike_their_nan_and_their_end():
    steps, values = np.arange(1, 1_000_001), np.ones(1_000_000)
    values[[123_456, 700_000, -1]] = 99, math.nan, 0.5
    curve = reduce_curve(steps, values)
    assert len(curve.means) <= BUCKETS
    assert (curve.highs.max(), curve.means[-1], curve.not_finite.tolist()) == (99, 0.5, [700_001])
    assert curve.firsts[curve.highs.argmax()] <= 123_457 <= curve.lasts[curve.highs.argmax()]


@given(st.lists(st.floats(), min_size=1, max_size=6), st.sampled_from([1, 100]))
def test_any_values_are_drawn_within_the_chart(values, repeats):
    series = Series("m", np.arange(len(values) * repeats), np.repeat(np.array(values, float), repeats))
    page = Page(chart(series, Scale(0, len(series.steps)), RunFacts(RunListing("", [], {}, [], [], None))))
    points = [p.split(",") for e in page.elements for p in e.attributes.get("points", "").split()]
    assert bool(points) == any(map(math.isfinite, values))
    assert all(0 <= float(x) <= 540 and 0 <= float(y) <= 220 for x, y in points)
    assert len(page.texts("line", "grid")) >= 2


@pytest.mark.parts
@pytest.mark.parametrize("dark", [False, True])
def test_chromium_draws_it_in_light_and_dark(resumed, tmp_path, dark):
    from PIL import Image

    report(resumed)
    shot = tmp_path / "page.png"
    chromium(tmp_path / "page.html", tmp_path / "profile", f"--screenshot={shot}", "--window-size=1200,900", dark=dark)
    pixels = np.asarray(Image.open(shot).convert("RGB")).astype(int)
    assert pixels.mean() < 60 if dark else pixels.mean() > 200
    blue = pixels[200:450, :, 2] - pixels[200:450, :, 0] > 80
    assert blue.any(axis=0).sum() > 400, "the curve spans its chart"


@pytest.mark.parts
def test_chromium_runs_our_script_and_no_other(hostile, tmp_path):
    report(hostile)
    file = tmp_path / "page.html"
    # The page allows scripts by their hash, so the test's own needs to be let in by a nonce.
    pointing = """<script nonce="test">
      const chart = document.querySelector("figure svg"), box = chart.getBoundingClientRect();
      chart.dispatchEvent(new PointerEvent("pointermove", {clientX: box.left, clientY: box.top}));
    </script><script>document.title = "ran"</script>"""
    file.write_text(re.sub("script-src", "script-src 'nonce-test'", file.read_text()) + pointing)
    page = Page(chromium(file, tmp_path / "profile", "--dump-dom").stdout)
    assert page.texts("title")[0] == [f"{MARKUP}: restpoint report"]
    assert page.texts("output") == [["1.0000 at step 1"], ["2.0000 at step 2"]]
    assert (
        len(json.loads(next(e for e in page.elements if "data-readouts" in e.attributes).attributes["data-readouts"]))
        == 2
    )


def test_only_the_best_is_highlighted_and_only_nan_is_flagged(resumed, tmp_path):
    assert report(resumed).texts("span", "pill prize") == [["lowest loss"]]
    model = torch.nn.Linear(1, 1).requires_grad_(False)
    with restpoint.Run(tmp_path / "diverged", {"model": model}, every=1, progress=False) as run:
        for _ in run.steps(1):
            model.bias.fill_(math.nan)
    page = report(tmp_path / "diverged")
    assert page.texts("span", "pill bad") == [["NaN or Inf in its weights"]]
    assert page.texts("span", "note") == [["finished"], ["the beginning"]]
