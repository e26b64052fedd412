"""``bias_variance``: how much of a model's loss comes from the sample that it was fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Unpack

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from overfit_lightning.curves.arguments import require_choice, require_count
from overfit_lightning.report import study_figures
from overfit_lightning.runners.job import TEST, Job, Outcome, Rows
from overfit_lightning.runners.job_runner import JobRunner
from overfit_lightning.runners.options import StudyOptions
from overfit_lightning.runners.outputs import TaskKind
from overfit_lightning.runners.predict import Predict
from overfit_lightning.scoring.decomposition import Decomposition, Loss, decompose
from overfit_lightning.scoring.intervals import mean_of_rows
from overfit_lightning.studies.ensembles.bagging import bag_jobs, finished
from overfit_lightning.studies.ensembles.boosting_rounds import Chain, grow
from overfit_lightning.studies.ensembles.metric import metric_name
from overfit_lightning.studies.final_split import set_test_aside
from overfit_lightning.studies.options import with_study_options
from overfit_lightning.studies.predictions import StudyPredictor
from overfit_lightning.studies.result import HELD, StudyResult, how_it_ran

_LOSSES: dict[str | None, Loss] = {
    "accuracy": "zero_one",
    **dict.fromkeys(("mse", "neg_mean_squared_error"), "squared_error"),
    **dict.fromkeys(("log_loss", "neg_log_loss"), "cross_entropy"),
}
_TERMS = ("loss", "bias", "variance", "net_variance")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BiasVariance(StudyResult):
    """The expected test loss in parts, with ``loss = bias + net_variance``.

    Attributes:
        metric: Which loss.
        loss: Its mean over the models and the test rows.
        bias: The loss of the models' central prediction. It includes the noise in the targets.
        variance: How far the models lie from that prediction.
        net_variance: The same, except under 0-1 loss, where straying from a wrong vote can help.
        table: These terms with 95% intervals over the test rows.
        by_row: The terms of each test row.
        predictions: Models by test rows: probabilities or values.
        test_rows: The test rows' numbers.
    """

    metric: Loss
    loss: float
    bias: float
    variance: float
    net_variance: float
    table: pd.DataFrame
    by_row: Decomposition = field(metadata=HELD)
    predictions: np.ndarray = field(metadata=HELD)
    test_rows: Rows

    def plot(self) -> Figure:
        """The loss beside its parts."""
        terms = self.table["mean"]
        labels = [name.replace("_", " ") for name in terms.index]
        title, axis = (
            f"Bias and variance of {len(self.predictions)} fits",
            self.metric.replace("_", " "),
        )
        return study_figures.plot_bars(title, axis, labels, terms, terms.index != "loss")

    def _summary(self) -> list[str]:
        larger = "Variance" if self.net_variance > self.bias else "Bias, with the noise,"
        return [
            f"{self.metric} {self.loss:.4g} = bias {self.bias:.4g} + variance "
            f"{self.net_variance:.4g}, over {len(self.predictions)} fits. {larger} is the larger.",
            self.table.to_string(float_format="{:.4g}".format, index_names=False),
        ]


@with_study_options
def bias_variance(
    make_model: Any,
    dataset: Any,
    rounds: int = 20,
    *,
    loss: Loss | None = None,
    test: Any = 0.25,
    ensemble: Literal["bagging", "boosting"] | None = None,
    members: int = 10,
    params: Mapping[str, Any] | None = None,
    predict: Predict | None = None,
    task: TaskKind | None = None,
    **options: Unpack[StudyOptions],
) -> BiasVariance:
    """Fit the model on bootstrap samples, and split its loss on the same test rows.

    Args:
        make_model: As for :func:`cross_validate`, as are the arguments not named here.
        rounds: How many samples.
        loss: ``"squared_error"``, ``"cross_entropy"`` or ``"zero_one"``. By default the first
            for values, the last for the votes of boosting, and otherwise cross-entropy.
        test: A test set, or the share of the rows to split off as one.
        ensemble: Study a bagged or boosted ensemble of the model instead.
        members: The size of that.
    """
    require_count("rounds", rounds, minimum=2)
    require_count("members", members)
    require_choice("loss", loss, "squared_error", "cross_entropy", "zero_one", None)
    require_choice("ensemble", ensemble, "bagging", "boosting", None)
    loss = loss or _loss_for(options.get("monitor"))
    runner = JobRunner(make_model, dataset, **options)
    predictor = StudyPredictor(runner, predict, task)
    if ensemble == "boosting":
        predictor.require_one_scaling("Boosting")
    rows, test_rows = set_test_aside(runner, test)
    if test_rows is None:
        raise ValueError("`test` must be a test set, or the share of the rows to split off.")
    settings = {"rounds": rounds, "ensemble": ensemble, "members": members, "test": test_rows}
    with runner.study(
        "bias_variance", rounds * (members if ensemble else 1), **settings, params=params
    ):
        samples = bag_jobs(runner, rows, params, rounds, runner.seed)
        predictions, jobs, outcomes = _fit_each(predictor, samples, ensemble, members, test_rows)
    targets, task = predictor.targets(TEST)[test_rows], predictor.task
    usual: Loss = "zero_one" if ensemble == "boosting" else "cross_entropy"
    loss = loss or ("squared_error" if task == "regression" else usual)
    if task == "regression" and loss != "squared_error":
        raise ValueError(f"The model predicts values, so its loss cannot be {loss!r}.")
    if task == "multiclass" and loss == "squared_error":
        targets = np.eye(predictions.shape[-1])[targets]
    parts = decompose(predictions, targets, loss)
    units = None if runner.setup.test_data else runner.splitter.units(test_rows)
    terms = {name: mean_of_rows(getattr(parts, name), units) for name in _TERMS}
    highest = 1.0 if loss == "zero_one" else np.inf
    terms = {k: x.within(-highest if k == "net_variance" else 0, highest) for k, x in terms.items()}
    table = pd.DataFrame.from_dict(terms, "index", columns=["mean", "low", "high"])
    return BiasVariance(
        metric=loss,
        table=(table if loss == "zero_one" else table.drop("net_variance")).rename_axis("term"),
        by_row=parts,
        predictions=predictions,
        test_rows=test_rows,
        **table["mean"].to_dict(),
        **how_it_ran(jobs, outcomes),
    )


def _loss_for(monitor: str | None) -> Loss | None:
    if (name := metric_name(monitor)) in (None, "loss"):
        return None
    if name not in _LOSSES:
        raise ValueError(
            f"bias_variance cannot split {monitor!r} into bias and variance. Pass "
            "loss='squared_error', 'cross_entropy' or 'zero_one'."
        )
    return _LOSSES[name]


def _fit_each(
    predictor: StudyPredictor,
    samples: list[Job],
    ensemble: str | None,
    members: int,
    test_rows: Rows,
) -> tuple[np.ndarray, list[Job], list[Outcome]]:
    """The test predictions of what each sample gives, and every job with its outcome."""
    runner = predictor.runner
    if ensemble == "boosting":
        chains = [Chain(predictor, x.train, x.params, None, x.seed) for x in samples]
        jobs, outcomes = grow(chains, members, None)
        return np.stack([x.predictions(test_rows, TEST) for x in chains if x.jobs]), jobs, outcomes
    bags = [
        bag_jobs(runner, x.train, x.params, members, x.seed) if ensemble else [x] for x in samples
    ]
    jobs = [job for bag in bags for job in bag]
    fitted, means = finished(runner, jobs, outcomes := runner.run(jobs)), []
    for bag in bags:
        if each := [
            predictor.calibrated(x, fitted[x], test_rows, TEST) for x in bag if x in fitted
        ]:
            means.append(np.mean(each, 0))
    return np.stack(means), jobs, outcomes
