"""Text logs, clean and untidy, give the numbers that were written into them."""

import json
import math
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import overfit_lightning as ol
from overfit_lightning.logs.reading import MAX_BYTES
from tests.support.sample_logs import (
    BEST,
    FALLING,
    TRAIN,
    VAL,
    read,
    read_all,
    table,
    trainer_state,
    write,
)

CLEAN = table()
LINES = table("", '{{"epoch": {e}, "train_loss": {t}, "test_loss": {v}, "test_acc1": 50}}')
SAME_RUN = {
    "keras": table("epoch,a_loss,loss,val_a_loss,val_loss", "{e},9,{t},9,{v}"),
    "keras data frame": table(",loss,val_loss"),
    "no counter": table("loss,val_loss", "{t},{v}"),
    "timm, header on each row": table("", "epoch,train_loss,eval_loss\n{e},{t},{v}"),
    "fastai": table("epoch,train_loss,valid_loss,time", "{e},{t},{v},00:07"),
    "lightning": table(
        "epoch,step,test_loss,train_loss_epoch,train_loss_step,val_loss_epoch,val_loss_step",
        "{e},{s},,,7,,\n,{e},,,,,8\n{e},{s},,,,{v},\n{e},{s},,{t},,,",
    )
    + "20,200,0.01,,,,\n",
    "best so far": table("epoch,train/loss,val/loss,val/loss_best", "{e},{t},{v},0.1"),
    "free spelling": table("Epoch,TrainLoss,valloss"),
    "words": table("Epoch,Training Loss,Validation Loss"),
    "upper case": CLEAN.upper(),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "# " + CLEAN.replace(",", "  "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": table(row='{e},"{t}","{v}"').replace(".", ","),
    "thousands": table("step,loss,val_loss", '"1,{s:03}",{t},{v}'),
    "byte-order mark": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "padded": table("   epoch ,   loss ,  val_loss ", "  {e} ,  {t} ,  {v} "),
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "title": "Training loss, run 3\nExported,2024\n\n" + CLEAN,
    "summary": CLEAN + "best,0.01,0.01\n",
    "totals": CLEAN + ",0.01,0.01\n",
    "best row again": CLEAN + f"{BEST},{TRAIN[BEST]},{VAL[BEST]}\n",
    "no last newline": CLEAN.rstrip(),
    "latest first": "epoch,loss,val_loss\n" + "".join(CLEAN.splitlines(True)[:0:-1]),
    "tensors": table(row="{e}/20,\"tensor({t}, device='cuda:0')\",[{v}]"),
    "nan for empty": table(row="{e},{t},nan\n{e},nan,{v}"),
    "phases": table("epoch,phase,loss", "{e},train,{t}\n{e},val,{v}"),
    "steps within epochs": table("epoch,step,loss,val_loss", "{e},0,{t},\n{e},1,{t},{v}"),
    "json lines": "Started\n" + LINES,
    "nested json": table("", '{{"train": {{"loss": {t}}}, "val": {{"loss": "{v}"}}}}'),
    "json array": f"[{','.join(LINES.splitlines())}]",
    "json history": json.dumps({"loss": TRAIN, "val_loss": VAL}),
    "trainer state": trainer_state(),
    "on one line": trainer_state(indent=None),
    "evaluated again": trainer_state({"epoch": 20, "eval_loss": 0.1, "step": 200}),
    "best model evaluated": trainer_state({"epoch": 20.3, "eval_loss": min(VAL), "step": 203}),
}


@pytest.mark.parametrize("text", SAME_RUN.values(), ids=SAME_RUN)
def test_layouts_of_one_run(text):
    (run,) = read_all(text)
    assert run.history.val == VAL
    assert run.history.train == pytest.approx(TRAIN)


def test_counters_are_the_logs_own():
    history = read(trainer_state())
    assert (history.name, history.best_epoch) == ("eval_loss", BEST + 1)
    assert history.steps == list(range(10, 201, 10))


def test_ultralytics_losses_are_summed_and_others_are_not():
    header = "epoch,train/box_loss,train/cls_loss,val/box_loss,val/cls_loss"
    text = table(header, "{e},{t},1,{v},2")
    history = read(text + "20,1,1,0,0\n")
    assert history.val == pytest.approx([x + 2 for x in VAL])
    assert history.train == pytest.approx([x + 1 for x in TRAIN])
    with pytest.raises(ValueError, match=r"several columns.*val/kl_loss, val/cls_loss"):
        read(text.replace("box", "kl"))
    assert read(text.replace("box", "kl"), val="val/kl_loss+val/cls_loss").train == history.train


def test_named_columns():
    text = table("epoch,acc,val_acc,a,b", "{e},{v},{t},{t},{v}")
    history = read(text, val="VAL_ACC")
    assert (history.mode, history.val, history.train) == ("max", TRAIN, VAL)
    assert read(text, train="a", val="b", mode="min").train == TRAIN


def test_checks_are_kept_without_training_values():
    history = read("epoch,loss,val_loss\n0,,3\n1,2,NA\n2,1.5,2\n3,,1\n4,1,nan\n")
    assert history.epochs == [0, 2, 3, 4]
    assert history.val == pytest.approx([3, 2, 1, math.nan], nan_ok=True)
    assert history.train == pytest.approx([math.nan, 1.5, math.nan, 1], nan_ok=True)


def test_an_unmatched_training_column_is_offered():
    (run,) = read_all(table("epoch,train_loss,val_mae"))
    assert run.train_column is None
    assert "--train: train_loss" in run.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN + table(val=FALLING),
        CLEAN + table("", val=FALLING),
        CLEAN + table("EPOCH,VAL_LOSS,LOSS", "{e},{v},{t}", val=FALLING),
        CLEAN + "epoch,loss,val_loss\n0,4.9,00:03\n" + table(val=FALLING),
        table("loss,val_loss", "{t},{v}") + table("loss,val_loss", "{t},{v}", val=FALLING),
        table("fold,loss,val_loss", "a,{t},{v}") + table("", "b,{t},{v}", val=FALLING),
    ],
)
def test_appended_runs_are_told_apart(text):
    first, second = read_all(text)
    assert (first.history.val, second.history.val) == (VAL, FALLING)
    assert first.history.train == second.history.train == TRAIN
    assert first.name != second.name
    with pytest.warns(ol.OverfitWarning, match="2 runs"):
        assert read(text) == second.history


def test_a_resume_replaces_what_it_repeats():
    lost = table(train=TRAIN[:8] + [9] * 4, val=VAL[:8] + [0.1] * 4)
    history = read(lost + table(train=TRAIN[8:], val=VAL[8:], first=8))
    assert (history.train, history.val, history.epochs) == (TRAIN, VAL, list(range(20)))


@pytest.mark.parametrize("split", [1, 12])
def test_a_stage_whose_loss_carries_on_is_the_same_run(split):
    train = [1.0, *(0.9 * x for x in TRAIN[:-1])]
    (run,) = read_all(table(train=train[:split]) + table(train=train[split:], val=VAL[split:]))
    assert run.history.val == VAL
    assert "new stage" in run.notes[0]


def test_many_repeated_steps_are_not_many_runs():
    rows = (f"{n},{n},\n" * (1 + (n % 3 == 0)) + f"{n},,1\n" * (n % 100 == 99) for n in range(4000))
    assert len(read("step,loss,val_loss\n" + "".join(rows))) == 40


def test_weights_and_biases_export():
    names = [
        f"{run} - {x}/loss{end}" for run in "ab" for x in ("train", "val") for end in ("", "__MIN")
    ]
    runs = read_all(table(f"Step,{','.join(names)}", "{e},{t},0,{v},0,{v},0,{t},0"))
    assert [(run.part, run.history.val) for run in runs] == [("a", VAL), ("b", TRAIN)]


@pytest.mark.parametrize("text", [CLEAN, LINES, trainer_state()], ids=["csv", "lines", "state"])
def test_a_cut_anywhere_gives_what_is_there(text):
    lengths = set()
    for end in range(len(text) - 250, len(text), 3):
        history = read(text[:end])
        assert history.val[:-1] == VAL[: len(history) - 1]
        assert history.val[-1] == pytest.approx(VAL[len(history) - 1], abs=1e-4)
        lengths.add(len(history))
    assert len(lengths) > 1


def test_a_lost_exponent_is_noticed():
    assert len(read("epoch,val_loss\n0,2.23456789e-05\n1,1.23456789e-05\n2,1.13456789e-0")) == 2


def test_a_broken_line_in_the_middle_warns():
    with pytest.warns(ol.OverfitWarning, match="line 3"):
        assert len(read(LINES.replace('"epoch": 2,', '"epo'))) == 19


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "empty"),
        (CLEAN.encode("utf-16"), {}, "UTF-16"),
        ("1,2\n3,4\n", {}, "no header"),
        ("epoch 1 loss=0.5 val_loss=0.6\n", {}, "no header"),
        (table("epoch,loss,val_acc"), {}, "no validation loss.*epoch, loss, val_acc"),
        ("epoch,train_loss,test_loss\n0,2,\n1,1,\n2,,1\n", {}, "no validation loss"),
        (table("epoch,val_loss,val_loss"), {}, "val_loss twice"),
        (CLEAN.replace(".", ","), {}, "line 2 has 5 cells.*decimal commas"),
        (CLEAN.replace(str(VAL[3]), "#DIV/0!"), {}, "line 5: '#DIV/0!' in val_loss"),
        (CLEAN.replace("\n3,", '\n3,"'), {}, "quotation mark"),
        (CLEAN, {"val": "val_f1"}, "'val_f1' is not in the log. Found: epoch, loss, val_loss"),
        (table("epoch,loss,score"), {"val": "score"}, "--mode"),
        ('{\n"lr": 0.1\n}', {}, "no log_history"),
        (trainer_state().replace('"step": 50', "step"), {}, "damaged near"),
        ('{"a": ' * 5000, {}, "cannot be read"),
        ("epoch,val_loss\n" + "".join(f"0,{n}\n1,0\n" for n in range(1100)), {}, "1,000 runs"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_name_the_cause(text, options, message):
    with pytest.raises(ValueError, match=f"^log.csv: .*{message}"):
        read(text, **options)


def test_size_limit():
    os.truncate(write("huge.csv", CLEAN), MAX_BYTES + 1)
    with pytest.raises(ValueError, match="over the limit of 2 GB"):
        ol.read_log("huge.csv")


def test_missing_file():
    with pytest.raises(FileNotFoundError):
        ol.read_log("nowhere.csv")


CELLS = st.sampled_from(["", "0", "1", "2", "3", "0.5", "-1", "nan", "inf", "1e308", "x", "loss"])


@settings(max_examples=60)
@given(st.lists(st.lists(CELLS, min_size=3, max_size=5), max_size=12))
def test_any_table_gives_runs_or_one_line(rows):
    text = "epoch,step,lr,loss,val_loss\n" + "".join(",".join(row) + "\n" for row in rows)
    try:
        outcome = all(len(run.history) for run in read_all(text))
    except ValueError as error:
        outcome = str(error).startswith("log.csv: ") and "cannot be read" not in str(error)
    assert outcome
