"""A fit that is killed, interrupted or starved leaves the best weights and a sound module."""

import math
import multiprocessing
import os
import random
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.profilers import PassThroughProfiler

import overfit_lightning as ol
from tests.support.tiny import (
    Resumable,
    Witness,
    assert_handed_back,
    fit,
    loaders,
    make_trainer,
    same_weights,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")

SCRIPT, BEST, EPOCHS = [5, 3, 3.5, 4], 1, 4
# Autograd does not survive a fork once it has started threads for a GPU.
PROCESSES = multiprocessing.get_context(
    "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
)


def exit_code_of(function, *arguments):
    child = PROCESSES.Process(target=function, args=arguments)
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode


class Fuse(PassThroughProfiler):
    """Lightning tells its profiler of every hook. At the chosen one this kills the process."""

    def __init__(self, length=math.inf):
        super().__init__()
        self.length, self.burnt = length, 0

    def start(self, action_name):
        self.burnt += 1
        if self.burnt == self.length:
            os.kill(os.getpid(), signal.SIGKILL)


def fit_in(folder, fuse=None):
    """What a restarted job does: go on from the last checkpoint, if there is one."""
    module, callbacks, last = Resumable(SCRIPT), ol.guard(), Path(folder, "last.ckpt")
    saver = ModelCheckpoint(folder, save_last=True, enable_version_counter=False)
    resumed = last if last.exists() else None
    trainer = fit(module, *callbacks, saver, profiler=fuse, max_epochs=EPOCHS, ckpt_path=resumed)
    return trainer, module, callbacks


def test_a_fit_killed_at_20_points_resumes_to_the_same_result():
    fuse = Fuse()
    _, whole, expected = fit_in("whole", fuse)
    # Most hooks are those of steps, so the hand-over at the very end gets points of its own.
    draw, ending = random.Random(0), fuse.burnt - 25
    points = draw.sample(range(1, ending), 16) + draw.sample(range(ending, fuse.burnt), 4)
    for point in points:
        assert exit_code_of(fit_in, str(point), Fuse(point)) == -signal.SIGKILL
        trainer, module, resumed = fit_in(str(point))
        assert same_weights(module, whole), point
        best = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
        assert same_weights(best, whole), point
        assert (resumed[0].history, resumed[3].history) == (
            expected[0].history,
            expected[3].history,
        )
        assert resumed[1].moves == expected[1].moves, point


class Keyboard:
    """Presses Ctrl-C as the package is about to run one of its lines for the first time.

    It starts to count after the first check, and without a place it only notes the lines.
    """

    def __init__(self, stopper, place=None):
        self.stopper, self.place, self.seen = stopper, place, {}
        self.package = str(Path(ol.__file__).parent)

    def __enter__(self):
        self.handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        self.tracer = sys.gettrace()
        sys.settrace(self.trace)
        return self

    def __exit__(self, *_):
        sys.settrace(self.tracer)
        signal.signal(signal.SIGINT, self.handler)

    def trace(self, frame, event, argument):
        path = frame.f_code.co_filename
        # Those two run more lines than all the rest, and never without snapshot.py around them.
        if not path.startswith(self.package) or path.endswith(("kinds.py", "restorers.py")):
            return None
        place = (path, frame.f_code.co_name, frame.f_lineno)
        if event == "line" and self.stopper.history.epochs:
            self.seen[place] = True
            if place == self.place:
                sys.settrace(None)
                self.place = None
                signal.raise_signal(signal.SIGINT)
        return self.trace


def assert_left_as_built(trainer, module):
    assert "log" not in vars(module)
    assert not {"training_step", "lightning_module_state_dict"} & vars(trainer.strategy).keys()
    assert "run" not in vars(trainer.fit_loop.epoch_loop.val_loop)
    assert module.net[1].momentum == 0.1
    [optimizer] = trainer.optimizers
    assert [len(group["params"]) for group in optimizer.param_groups] == [6]
    assert not optimizer._optimizer_step_pre_hooks


def test_ctrl_c_at_any_line():
    def run(place):
        module, callbacks = Resumable(SCRIPT), ol.guard()
        trainer = make_trainer(*callbacks, ol.InputNoise(), max_epochs=3, num_sanity_val_steps=0)
        with Keyboard(callbacks[3], place) as keyboard:
            try:
                trainer.fit(module, *loaders())
            except SystemExit:
                assert place is not None
            else:
                assert place is None, "the Ctrl-C was lost"
        return trainer, module, callbacks[3], list(keyboard.seen)

    witness = Witness()
    fit(Resumable(SCRIPT), *ol.guard(), ol.InputNoise(), witness, max_epochs=3)
    places = run(None)[-1]
    delicate = [x for x in places if x[1] in ("copy_weights", "exchange", "_write", "__exit__")]
    draw = random.Random(0)
    for place in draw.sample(delicate, 8) + draw.sample(places, 12):
        trainer, module, stopper, _ = run(place)
        assert same_weights(module, witness.scored[stopper.best_epoch]), place
        assert_left_as_built(trainer, module)


def test_a_second_ctrl_c_ends_a_pass_that_hangs():
    class Hanging(Resumable):
        def validation_step(self, batch, batch_idx):
            while "log" in vars(self) and self.current_epoch == 2:
                os.write(presses, b"!")  # all else that the step does is undone
                signal.raise_signal(signal.SIGINT)
            super().validation_step(batch, batch_idx)

    module, witness, callbacks = Hanging(SCRIPT), Witness(), ol.guard()
    record, presses = os.pipe()
    trainer = make_trainer(*callbacks, witness)
    with Keyboard(callbacks[3]), pytest.raises(SystemExit):
        trainer.fit(module, *loaders())
    assert os.read(record, 10) == b"!!"
    assert same_weights(module, witness.scored[BEST])
    assert_left_as_built(trainer, module)


@pytest.mark.parametrize(
    "hook", ["training_step", "on_after_backward", "validation_step", "on_validation_epoch_end"]
)
def test_an_exception_in_the_users_code(hook):
    def failing(self, *arguments):
        if self.current_epoch == 3:
            raise LookupError("the user's own")
        return getattr(Resumable, hook)(self, *arguments)

    module, witness = type("Failing", (Resumable,), {hook: failing})(SCRIPT), Witness()
    callbacks = ol.guard()
    trainer = make_trainer(*callbacks, ol.Mixup(), witness, ModelCheckpoint())
    with pytest.raises(LookupError, match="the user's own"):
        trainer.fit(module, *loaders())
    assert_left_as_built(trainer, module)
    assert callbacks[0].history.train_source == "clean"
    module.__class__ = Resumable
    assert_handed_back(trainer, module, witness.scored[BEST])


@pytest.mark.parametrize("source", ["loss", "inputs"])
def test_a_nan_that_spreads_to_every_weight(source):
    class Poisoned(Resumable):
        def training_step(self, batch, batch_idx):
            poison = math.nan if self.global_step == 13 else 1.0
            if source == "inputs":
                return self.loss([batch[0] * poison, batch[1]])
            return self.loss(batch) * poison

    module, witness = Poisoned(), Witness()
    monitor, regularizer, _, stopper = callbacks = ol.guard()
    trainer = fit(module, *callbacks, witness, ModelCheckpoint(), max_epochs=9, logger=True)
    assert witness.scored[-1]["net.0.weight"].isnan().all()
    assert (stopper.stopped_epoch, monitor.diagnosis.verdict) == (3, "diverged")
    assert all(math.isfinite(x) for move in regularizer.moves for x in move.values())
    assert_handed_back(trainer, module, witness.scored[stopper.best_epoch])


class FillsTheDisk(Witness):
    """From the start of an epoch, or of the hand-over, the system refuses to let files grow."""

    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == self.epoch:
            limit_files(100)

    def on_train_end(self, trainer, module):
        limit_files(100)


def limit_files(size=None):
    import resource

    highest = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (size or highest, highest))


def fit_on_a_full_disk(epoch, extra):
    module, witness, saver = Resumable(SCRIPT), FillsTheDisk(epoch), ModelCheckpoint("saved")
    others = [OnExceptionCheckpoint("saved")] if extra == "checkpoint on exception" else []
    trainer = make_trainer(*ol.guard(verbose=extra == "printing"), witness, saver, *others)
    if extra == "printing":
        sys.stdout = Path("printed").open("w", buffering=1)  # noqa: SIM115
    # Only best.ckpt is the package's own file, and a fit does not fail for want of it.
    fails = epoch is not None or extra is not None
    ending = pytest.raises(OSError, match="too large") if fails else nullcontext()
    with pytest.warns(ol.OverfitWarning, match="could not"), ending:
        trainer.fit(module, *loaders())
    limit_files()
    assert same_weights(module, witness.scored[BEST])
    assert_left_as_built(trainer, module)
    if not extra:
        with pytest.raises(ValueError, match="best"):  # and never the last epoch's, unawares
            trainer.test(dataloaders=loaders()[1])
    [left] = Path("saved").iterdir()
    resumed = Resumable(SCRIPT)
    fit(resumed, *ol.guard(), max_epochs=EPOCHS, ckpt_path=left)
    assert same_weights(resumed, module)


@pytest.mark.parametrize(
    ("epoch", "extra"),
    [(2, None), (None, None), (2, "checkpoint on exception"), (None, "printing")],
)
def test_a_full_disk(epoch, extra):
    assert exit_code_of(fit_on_a_full_disk, epoch, extra) == 0
