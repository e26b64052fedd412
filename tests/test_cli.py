"""``overfit-lightning diagnose``: its words, its JSON, its exit status and its page."""

import base64
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

import overfit_lightning as ol
from overfit_lightning.cli import main
from overfit_lightning.report import findings
from tests.support.sample_logs import BEST, FALLING, TRAIN, VAL, table, write


@pytest.fixture
def diagnose(capsys):
    write("runs/wide/metrics.csv", table())
    write("runs/narrow/metrics.csv", table(val=FALLING))

    def run(*arguments):
        return main(["diagnose", *map(str, arguments)]), *capsys.readouterr()

    return run


def test_one_run(diagnose):
    status, out, err = diagnose("runs/wide")
    stop = ol.replay(ol.History(TRAIN, VAL), budget=20)
    assert (status, err) == (0, "")
    assert stop < 19
    for words in (
        "overfitting. Validation is",
        f"{min(VAL):.4g} at epoch {BEST}.",
        f"{VAL[-1] - TRAIN[-1]:+.3g} at the end",
        f"{(19 - BEST) / 20:.0%} of the training",
        f"stopped at epoch {stop}, saving {(19 - stop) / 20:.0%} and keeping the best",
        "val_loss against loss",
        "L.Trainer(callbacks=ol.guard())",
    ):
        assert words in out


def test_a_folder_is_ranked(diagnose):
    out = diagnose("runs")[1]
    assert re.findall(r"^(\d) +(\w+) +(\w+)", out, re.MULTILINE) == [
        ("1", "narrow", "improving"),
        ("2", "wide", "overfitting"),
    ]


def test_json_is_strict(diagnose):
    write("runs/nan.csv", "epoch,val_loss\n0,nan\n1,inf\n")
    write("runs/train_only.csv", "epoch,loss\n0,1\n1,0\n")
    report = json.loads(diagnose("runs", "--json")[1], parse_constant=pytest.fail)
    _, wide, lost = report["runs"]
    assert (wide["best_index"], wide["best_value"], wide["n_checks"]) == (BEST, min(VAL), 20)
    assert (wide["train_column"], wide["val_column"]) == ("loss", "val_loss")
    assert (lost["verdict"], lost["best_value"], lost["gap"]) == ("diverged", None, None)
    assert lost.keys() == wide.keys()
    assert "train_only.csv: no validation loss" in report["errors"][0]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("runs --fail-on overfitting", 1),
        ("runs --fail-on diverged,overfitting", 1),
        ("--fail-on diverged overfitting runs", 1),
        ("runs --fail-on overfitting --fail-on diverged", 1),
        ("runs/narrow --fail-on overfitting", 0),
        ("runs", 0),
        ("runs --fail-on diverged", 2),
        ("runs/narrow nowhere", 2),
    ],
)
def test_exit_status(diagnose, arguments, status):
    write("runs/dead/metrics.csv", "")
    assert diagnose(*arguments.split())[0] == status


def test_an_unknown_verdict_is_refused(diagnose):
    with pytest.raises(SystemExit, match="2"):
        diagnose("runs", "--fail-on", "overfit")


def test_a_bad_file_gets_one_line(diagnose):
    status, out, err = diagnose(write("bad\n.csv", b"\x89PNG\0\1"))
    assert (status, out, err.count("\n")) == (2, "", 1)


def test_training_that_broke_down_after_the_last_check(diagnose):
    (run,) = json.loads(diagnose(write("a.csv", table() + "20,nan,\n"), "--json")[1])["runs"]
    assert (run["verdict"], run["n_checks"], run["best_index"]) == ("diverged", 20, BEST)


def test_the_stopper_knows_the_learning_rate(diagnose):
    write("a.csv", table("epoch,loss,val_loss,lr", "{e},{t},{v},{s}"))
    assert "waits out a learning-rate warm-up" in diagnose("a.csv")[1]


def test_a_long_run_is_replayed_on_spaced_checks(diagnose, monkeypatch):
    monkeypatch.setattr(findings, "MAX_REPLAYED", 20)
    train, val = ([x for x in side for _ in range(10)] for side in (TRAIN, VAL))
    (run,) = json.loads(diagnose(write("a.csv", table(train=train, val=val)), "--json")[1])["runs"]
    assert run["stop_index"] // 10 == ol.replay(ol.History(TRAIN, VAL), budget=20)
    assert "evenly spaced" in run["notes"][0]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_names_stay_text(diagnose):
    name, metric = "<script>[red]$^$\x1b:x:", "val_loss_<u>[/b]$^$\x07"
    write(f"runs/{name}.csv", table(f"epoch,loss,{metric}"))
    out = diagnose("runs", "--html", "out/report.html")[1]
    page = Page("out/report.html")
    for text in (out, page.text):
        assert r"<script>[red]$^$\x1b:x:" in text
        assert r"val_loss_<u>[/b]$^$\x07" in text
        assert "\x1b" not in text
    assert not page.tags & {"script", "u"}
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert str(Path.cwd()) not in page.text
    assert charts_in(page)[-1].count(f"best: {min(VAL):.4g} at epoch {BEST}") == 1


def charts_in(page):
    images = (link.partition(",")[2] for link in page.links if link.startswith("data:image"))
    return ["".join(ElementTree.fromstring(base64.b64decode(x)).itertext()) for x in images]


def test_the_page_compares_runs_of_one_metric(diagnose):
    write("runs/$^$.csv", table(val=[1e308, "inf", "nan"]))
    assert diagnose("runs", "--html", "report.html")[0] == 0
    overview, *others = charts_in(Page("report.html"))
    assert len(others) == 3
    assert all(label in overview for label in ("1. narrow", "2. wide", "3. $^$.csv"))


def test_the_page_never_replaces_a_log(diagnose):
    assert diagnose("--html", "runs/wide/metrics.csv", "runs/narrow")[0] == 2
    assert Path("runs/wide/metrics.csv").read_text() == table()


def test_a_csv_needs_no_heavy_import():
    script = (
        "import sys; from overfit_lightning.cli import main; main(['diagnose', 'a.csv']);"
        "assert not {'torch', 'pandas', 'matplotlib', 'tensorboard'} & set(sys.modules)"
    )
    write("a.csv", table())
    assert b"overfitting" in subprocess.check_output([sys.executable, "-c", script])
