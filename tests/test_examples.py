"""The examples, the YAML files and the manual's snippets all run."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI

import overfit_lightning as ol

ROOT = Path(__file__).parent.parent
SCRIPTS = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples/lightning_cli.py"})
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text()
]


def run_script(path, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
    return runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_example(script, monkeypatch, capsys):
    run_script(script, monkeypatch, 2)
    assert "Verdict:" in capsys.readouterr().out or Path(f"{script.stem}.png").stat().st_size


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_config_runs_and_so_does_the_copy_that_it_saves(config, monkeypatch, capsys):
    script = ROOT / "examples/lightning_cli.py"
    short = ["--trainer.max_epochs=2", "--trainer.limit_train_batches=3"]
    run_script(script, monkeypatch, "fit", "--config", config, *short)
    first = re.search("Restored: .*", capsys.readouterr().out)[0]
    run_script(script, monkeypatch, "fit", "--config", "lightning_logs/version_0/config.yaml")
    assert first in capsys.readouterr().out


@pytest.mark.parametrize(
    ("callback", "setting", "text", "expected"),
    [
        ("DropoutScheduler", "schedule", "{class_path: overfit_lightning.schedules.Linear, "
         "init_args: {start: 0, end: 0.5, over: 1.0}}", "Linear(start=0.0, end=0.5, over=1.0)"),
        ("DropoutScheduler", "schedule", "{class_path: overfit_lightning.schedules.LateDropout, "
         "init_args: {value: 0.5, cutoff: 3}}", "LateDropout(value=0.5, cutoff=3)"),
        ("DropoutScheduler", "schedule", "{class_path: overfit_lightning.schedules.Cosine, "
         "init_args: {start: 0, end: 0.5}}", "Cosine(start=0.0, end=0.5, over=1.0)"),
        ("DivergenceEarlyStopping", "rule", "{class_path: overfit_lightning.rules.GL}",
         "GL(threshold=5.0)"),
        ("DivergenceEarlyStopping", "rule", "{class_path: overfit_lightning.rules.PQ}",
         "PQ(threshold=1.0, strip=5)"),
    ],
)  # fmt: skip
def test_yaml_builds_the_class_and_the_span_that_it_names(
    callback, setting, text, expected, monkeypatch
):
    entry = f"{{class_path: overfit_lightning.{callback}, init_args: {{{setting}: {text}}}}}"
    Path("run.yaml").write_text(f"trainer: {{callbacks: [{entry}]}}")
    monkeypatch.setattr(sys, "argv", ["run"])
    cli = LightningCLI(ol.demo.MLP, args=["--config", "run.yaml"], run=False)
    assert repr(getattr(cli.trainer.callbacks[0], setting)) == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_snippets(page):
    snippets = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    scope = {}
    for snippet in snippets:
        exec(re.sub(r"max_epochs\W+\d+", lambda m: re.sub(r"\d+", "2", m[0]), snippet), scope)
    assert "ol" in scope


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in ol.__all__ if not re.search(rf"`{name}[(`]", reference)] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
