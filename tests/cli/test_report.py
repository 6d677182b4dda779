"""octet report. Charts are read back through their own axes."""

import json
import math
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.runs import metrics

AWKWARD = '<script>alert(1)<\\script> &amp; "é" <!--'
TRAINING_CHARTS = ["loss", "loss-time", "val-loss", "val-loss-time", "lr", "grad-norm", "speed"]


class Page(HTMLParser):
    def __init__(self, path="report.html"):
        super().__init__()
        self.source = Path(path).read_text(encoding="utf-8")
        self.tags, self.attributes, self.text = set(), set(), ""
        self.tables, self.rows, self.in_cell = {}, None, False
        self.feed(self.source)
        self.charts = dict(re.findall(r'<figure id="(.*?)">(.*?</svg>)', self.source, re.DOTALL))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes |= dict(attrs).keys()
        if tag == "table":
            self.rows = self.tables[attrs[0][1]] = []
        elif tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self.in_cell:
            self.rows[-1][-1] += data


def number_in(label):
    label = re.sub("^10(?=[⁻⁰¹²³⁴-⁹])", "1×10", label).replace("×10", "e")
    label = label.translate(str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789"))
    return float(label.replace("k", "e3").replace("M", "e6").replace("B", "e9"))


class Chart:
    """Places values as a reader would, by the labels of the ticks."""

    def __init__(self, svg):
        self.root = ElementTree.fromstring(re.sub(' xmlns=".*?"', "", svg))
        self.logarithmic = "log scale" in svg
        assert not re.search(r'="[^"]*\b(nan|inf)', svg)

    def ticks(self, axis):
        labels = self.root.findall(f"text[@class='{axis}']")
        baseline = 4 if axis == "y" else 0
        return [(number_in(label.text), float(label.get(axis)) - baseline) for label in labels]

    def pixel(self, axis, value):
        scale = math.log if axis == "y" and self.logarithmic else float
        (low, start), *_, (high, end) = self.ticks(axis)
        return start + (end - start) * (scale(value) - scale(low)) / (scale(high) - scale(low))

    def path(self, name, index=-1):
        """The points of a run's line, or with index 0, of its band."""
        (group,) = [g for g in self.root.findall("g") if g.findtext("title") == name]
        data = group.find("g")[index].get("d")
        return [(float(x), float(y)) for x, y in re.findall(r"([-\d.]+) ([-\d.]+)", data)]

    def check(self, name, points):
        # Places are written to a tenth of a pixel, and ticks' errors grow beyond the outer ones.
        drawn = [pixel for point in self.path(name) for pixel in point]
        wanted = [
            self.pixel(axis, v) for point in points for axis, v in zip("xy", point, strict=True)
        ]
        assert drawn == pytest.approx(wanted, abs=0.5)


def line(step, loss, **others):
    usual = {"lr": 0.01, "grad_norm": 1, "tokens_per_s": 1000, "seconds": step / 10}
    return json.dumps({"step": step, "loss": loss} | usual | others) + "\n"


def write_run(name, lines, config=""):
    Path(name).mkdir(parents=True)
    (Path(name) / "metrics.jsonl").write_text("".join(lines))
    (Path(name) / "config.cfg").write_text(config)


def test_the_page_shows_what_real_runs_logged(octet, tiny):
    octet.run("train", tiny, "run.dir=runs/a", "train.eval_every=2")
    octet.run("train", tiny, "run.dir=runs/b", "optimizer.lr=0.02", "run.stop_after=3")
    measured = octet.json("precision", "runs/a", "--by-layer", "--samples=1", "run.threads=1")
    Path("runs/a/precision.json").write_text(json.dumps(measured))
    result = octet.json("report", "runs/a", "runs/b/", "--out", "new/page.html")
    assert result == {"out": "new/page.html", "run_count": 2}

    page = Page("new/page.html")
    assert list(page.charts) == [*TRAINING_CHARTS, "layer-output", "layer-gradient"]
    assert [row[:3] for row in page.tables["runs"][1:]] == [
        ["a", "finished", "6"],
        ["b", "unfinished, at 50%", "3"],
    ]
    assert page.tables["runs"][1][-1] == f"{metrics('runs/a')[-1]['final_val_loss']:.4f}"
    assert page.tables["differences"] == [
        ["", "train.eval_every", "optimizer.lr"],
        ["a", "2", "0.01"],
        ["b", "200", "0.02"],
    ]
    assert ["model.dims", "e128h1d2w8"] in page.tables["shared"]
    for chart, run, x, y in [
        ("loss", "a", "step", "loss"),
        ("loss-time", "b", "seconds", "loss"),
        ("val-loss", "a", "step", "val_loss"),
        ("lr", "b", "step", "lr"),
        ("grad-norm", "a", "step", "grad_norm"),
        ("speed", "b", "step", "tokens_per_s"),
    ]:
        points = [(row[x], row[y]) for row in metrics(f"runs/{run}") if y in row]
        Chart(page.charts[chart]).check(run, points)
    layers = [(layer["layer"], layer["output_bp"]) for layer in measured["layers"]]
    Chart(page.charts["layer-output"]).check("a", layers)
    worst = [
        max(m["gradient_bp"] for m in measured["matrices"] if f"layers.{layer}." in m["name"])
        for layer in range(2)
    ]
    Chart(page.charts["layer-gradient"]).check("a", enumerate(worst))
    assert len(page.tables["matrices"]) == 1 + len(measured["matrices"])

    octet.run("report", "runs/a/precision.json", "--out", "layers.svg", "--chart", "layer-output")
    Chart(Path("layers.svg").read_text()).check("precision.json", layers)


def test_the_table_sets_the_final_result_apart_from_the_curve(octet):
    last = line(3, 1, val_loss=2.5, final_val_loss=2.75, early_stop=True)
    write_run("a", [line(1, 3, val_loss=3), line(2, 2, val_loss=2), last])
    write_run("b", [line(1, 3), line(2, 19833, diverged=True)])
    octet.run("report", "a", "b")
    page = Page()
    _, a, b = page.tables["runs"]
    assert (a[1], *a[-4:]) == ("stopped early", "2.0000", "2", "2.5000", "2.7500")
    assert b[1] == "diverged"
    Chart(page.charts["val-loss"]).check("a", [(1, 3), (2, 2), (3, 2.5)])


def test_the_last_validation_is_not_charted_as_training_time(octet):
    lines = [line(10, 3), line(20, 2, seconds=60, val_loss=2)]
    write_run("a", lines, "[train]\nsteps = 20\nbatch = 10\nlength = 10")
    octet.run("report", "a")
    Chart(Page().charts["loss-time"]).check("a", [(1, 3), (2, 2)])


def test_users_text_stays_text_and_nothing_is_fetched(octet):
    write_run(AWKWARD, [line(1, 3)], "[data]\nfield = <img src=x>")
    write_run("bad\udcff\x01", [line(1, 2)])
    sample = {"step": 1, "text": "\n</pre><a href=x>\0"}
    Path(AWKWARD, "samples.jsonl").write_text(json.dumps(sample) + "\n")
    layers = {"layers": [{"output_bp": 1}], "matrices": [{"name": "<iframe>"}]}
    Path(AWKWARD, "precision.json").write_text(json.dumps(layers))
    octet.run("report", ".", "--title", "</title><link>")
    page = Page()
    for text in [AWKWARD, "bad��", "<img src=x>", "\n\n</pre><a href=x>�", "<iframe>", "<link>"]:
        assert text in page.text
    assert not page.tags & {"script", "img", "a", "iframe", "link"}
    assert not page.attributes & {"src", "href"}
    assert not re.search(r"https?:|@import|url\([^#]", page.source)
    octet.run("report", ".", "--out", "chart.svg")
    assert AWKWARD in ElementTree.parse("chart.svg").getroot().itertext()


def test_broken_runs_show_what_they_have(octet):
    write_run("torn", [line(1, 3), line(2, 2), line(3, 1)[:20]])
    write_run("damaged", [line(1, 3), "\0\0\0\n", "[]\n", line(3, 1)], "[nonsense]\nkey = 1")
    write_run("rewound", [line(1, 3), line(2, 9), line(3, 9), line(2, 2)])
    write_run("respelt", ["\ufeff", line(1, 3).replace("\n", "\r\n\r\n"), line(2, 2).strip()])
    write_run("diverged", [line(1, 3), line(2, None, grad_norm=None, skipped=True)])
    write_run("empty", [])
    Path("empty/precision.json").touch()
    warnings = [text for text in octet.run("report", ".").stderr.splitlines() if "warning" in text]
    assert len(warnings) == 3
    assert "damaged/metrics.jsonl has 2 damaged lines" in warnings[0]
    page = Page()
    chart = Chart(page.charts["loss"])
    for name in ["torn", "rewound", "respelt"]:
        chart.check(name, [(1, 3), (2, 2)])
    chart.check("damaged", [(1, 3), (3, 1)])
    chart.check("diverged", [(1, 3)])
    assert len(chart.root.findall(".//*[@class='fault']")) == 1
    assert {row[0]: row[1] for row in page.tables["runs"]}["diverged"] == "diverged; 1 step skipped"

    octet.run("report", "empty")
    assert "No step has been logged yet" in Page().text


@pytest.mark.parametrize(
    "losses",
    [
        [2],
        [0, 0],
        [2, 2.00001],
        [1.5, 1.501],
        [-1, 3],
        [2e-7, 7e-7],
        [3, 70],
        [2, 3e38],
        [5e4, 3e5],
    ],
)
def test_ticks_suit_any_values(octet, losses):
    write_run("a", [line(step, loss) for step, loss in enumerate(losses, 1)])
    octet.run("report", "a", "--out", "a.svg")
    chart = Chart(Path("a.svg").read_text())
    chart.check("a", enumerate(losses, 1))
    ticks = chart.ticks("y")
    assert 3 <= len({value for value, _ in ticks}) == len(ticks) <= 10
    for value, pixel in ticks:
        assert chart.pixel("y", value) == pytest.approx(pixel, abs=0.2)
    assert all(0 < y < 250 for _, y in chart.path("a"))


def test_a_long_run_makes_a_small_page_that_keeps_its_spikes(octet):
    write_run("a", [line(step, 9 if step == 12345 else 2) for step in range(1, 30001)])
    octet.run("report", "a")
    page = Page()
    assert len(page.source) < 100_000
    chart = Chart(page.charts["loss"])
    x, y = min(chart.path("a", 0), key=lambda point: point[1])
    assert x == pytest.approx(chart.pixel("x", 12345), abs=2)  # the width of one mean
    assert y == pytest.approx(chart.pixel("y", 9), abs=0.5)


def test_a_dozen_runs_look_different_but_seeds_alike(octet):
    for number in range(12):
        for seed in (1, 2):
            config = f"[train]\nseed = {seed}\nbatch = {number + 1}"
            write_run(f"runs/v{number}/seed-{seed}", [line(1, 3), line(2, 2)], config)
    assert octet.json("report", "runs", "runs/v3/seed-1")["run_count"] == 24
    root = Chart(Page().charts["loss"]).root
    legend = [text.text for text in root.findall("text") if "seeds" in text.text]
    assert legend == [f"v{number} (2 seeds)" for number in range(12)]
    looks = [
        (group.get("stroke"), group.find("g/path").get("stroke-dasharray"))
        for group in root.findall("g[title]")
    ]
    assert looks[::2] == looks[1::2]
    assert len(set(looks)) == 12


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a", "absent"], "cannot read absent"),
        (["a", "empty"], "empty holds no run"),
        (["a/metrics.jsonl"], "not a run folder"),
        (["other.json"], "--by-layer"),
        (["a", "--out", "a/metrics.jsonl"], "must end in .html"),
        (["a", "--out", "empty"], "is a folder"),
        (["a", "--chart", "lr"], "needs --out FILE.svg"),
        (["a", "--out", "a.svg", "--chart", "heat"], "not one of loss, loss-time"),
        (["a", "--out", "a.svg", "--chart", "val-loss"], "no points"),
    ],
)
def test_bad_input_is_refused(octet, arguments, words):
    write_run("a", [line(1, 3)])
    Path("empty").mkdir()
    Path("other.json").write_text("{}")
    assert words in octet.refuses("report", *arguments)
