"""Ensemble: its arithmetic, its place in a Trainer, and its file."""

import copy
import pickletools
import zipfile
from functools import partial

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier
from torch import nn
from torch.utils.data import DataLoader

import overfit_lightning as ol
from tests.support.studied import Binary, Net, Regressor, Steps, cross_validate, table, tensors
from tests.support.tiny import make_trainer

INPUTS, LABELS = tensors().tensors


class Other(Steps, pytorch_lightning.LightningModule):
    pass


class Softmaxed(Net):
    def forward(self, inputs):
        return self.net(inputs).softmax(1)


def members(make_model=Net, **settings):
    torch.manual_seed(0)
    return [make_model(**settings) for _ in range(3)]


@torch.no_grad()
def outputs_of(models):
    return torch.stack([model.eval()(INPUTS) for model in models])


def test_mean_probability_and_vote():
    models = members(dropout=0.5)
    ensemble, vote = ol.Ensemble(models), ol.Ensemble(models, "vote", weights=[1, 1, 3])
    torch.testing.assert_close(ensemble(INPUTS), outputs_of(models).softmax(2).mean(0))
    labels = outputs_of(models).argmax(2)
    assert list(vote.predict(INPUTS.double().numpy())) == labels[2].tolist()
    shares = (F.one_hot(labels) * torch.tensor([0.2, 0.2, 0.6])[:, None, None]).sum(0)
    np.testing.assert_allclose(vote.predict_proba(INPUTS), shares)
    differs = (labels != ensemble(INPUTS).argmax(1)).float().mean(0)
    assert differs.any()
    np.testing.assert_allclose(ensemble.disagreement(INPUTS), differs)


def test_each_members_outputs_are_read_for_what_they_are():
    logits, squashed = members(), members(Softmaxed)
    mixed = ol.Ensemble([logits[0], squashed[1], ol.Ensemble(logits[2:])])
    torch.testing.assert_close(mixed(INPUTS), ol.Ensemble(logits)(INPUTS))
    binary, values = members(Binary), members(Regressor)
    torch.testing.assert_close(ol.Ensemble(binary)(INPUTS), outputs_of(binary).sigmoid().mean(0))
    ensemble = ol.Ensemble(values)
    torch.testing.assert_close(ensemble(INPUTS), outputs_of(values).mean(0))
    spread = outputs_of(values).std(0, correction=0)
    np.testing.assert_allclose(ensemble.disagreement(INPUTS), spread, atol=1e-6)


def test_a_first_logit_between_zero_and_one_is_still_a_logit():
    class Halved(Binary):
        def forward(self, inputs):
            return super().forward(inputs) / 2

    model = members(Halved)[0]
    ensemble, first = ol.Ensemble([model]), INPUTS[model(INPUTS).argmax()][None]
    assert 0 < model(first) < 1
    torch.testing.assert_close(ensemble(first), model(first).sigmoid())


def test_outputs_whose_class_axis_is_in_doubt():
    models, tokens = members(), INPUTS.view(18, 5, 6)
    with pytest.raises(ValueError, match="either axis could be the classes"):
        ol.Ensemble(models)(tokens)
    turned = ol.Ensemble(models, task="multiclass", predict=lambda model, batch: model(batch[0]).mT)
    torch.testing.assert_close(turned(tokens).mT.reshape(90, 3), ol.Ensemble(models)(INPUTS))


def test_estimators_combine_as_in_scikit_learn_and_beside_networks():
    inputs, names = table()[0], np.array([*"abc"])[table()[1]]
    parts = [("linear", LogisticRegression()), ("tree", DecisionTreeClassifier(max_depth=2))]
    reference = VotingClassifier(parts, voting="soft").fit(inputs, names)
    fitted = [model.fit(inputs, names) for _, model in parts]
    ensemble = ol.Ensemble(fitted)
    np.testing.assert_allclose(
        ensemble.predict_proba(inputs), reference.predict_proba(inputs), 1e-5
    )
    assert list(ensemble.predict(inputs)) == list(reference.predict(inputs))
    network = members()[0]
    expected = (network(INPUTS).softmax(1).detach().numpy() + fitted[0].predict_proba(inputs)) / 2
    np.testing.assert_allclose(ol.Ensemble([fitted[0], network]).outputs(inputs), expected, 1e-5)


@pytest.mark.parametrize(("kind", "namespace"), [(Net, lightning), (Other, pytorch_lightning)])
def test_fold_models_in_a_trainer(kind, namespace):
    cv = cross_validate(kind)
    ensemble, loader = ol.Ensemble(cv.models), DataLoader(tensors(), 32)
    trainer, mean = make_trainer(namespace=namespace), outputs_of(cv.models).softmax(2).mean(0)
    [scores] = trainer.test(ensemble, loader, verbose=False)
    assert scores["test_loss"] == pytest.approx(F.nll_loss(mean.log(), LABELS).item())
    assert scores["test_acc"] == pytest.approx((mean.argmax(1) == LABELS).float().mean().item())
    assert scores["test_disagreement"] == pytest.approx(ensemble.disagreement(INPUTS).mean())
    torch.testing.assert_close(torch.cat(trainer.predict(ensemble, loader)), mean)
    torch.testing.assert_close(copy.deepcopy(cv.ensemble())(INPUTS), mean)
    assert isinstance(ensemble, ol.Ensemble)


def test_a_members_own_transfer_hook_applies_to_it_alone():
    class Shifted(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch[0] += 1
            return batch

    shifted, plain = Shifted().eval(), Net().eval()
    expected = (shifted(INPUTS + 1).softmax(1) + plain(INPUTS).softmax(1)) / 2
    torch.testing.assert_close(ol.Ensemble([shifted, plain])(INPUTS), expected)


def test_saved_and_loaded_without_code():
    models = [Regressor(hidden=3), Regressor(hidden=5)]
    ensemble = ol.Ensemble(models, "sum", weights=[1, 0.5], offset=2)
    ensemble.save("models/ensemble.pt")
    torch.testing.assert_close(
        ol.Ensemble.load("models/ensemble.pt", Regressor)(INPUTS), ensemble(INPUTS)
    )
    with zipfile.ZipFile("models/ensemble.pt") as archive:
        pickled = archive.read(next(x for x in archive.namelist() if x.endswith("data.pkl")))
    named = {x.split()[0] for code, x, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    assert named <= {"torch", "torch._utils", "collections"}


def test_settings_and_labels_are_saved_too():
    inputs, names = table()[0], np.array([*"abc"])[table()[1]]
    ensemble = cross_validate(data=(inputs, names), params={"hidden": 5}).ensemble("vote")
    ensemble.save("folds.pt")
    assert list(ol.Ensemble.load("folds.pt", Net).predict(inputs)) == list(ensemble.predict(inputs))
    trees = cross_validate(DecisionTreeClassifier, (inputs, names)).ensemble()
    trees.save("trees.pt")
    assert list(ol.Ensemble.load("trees.pt").predict(inputs)) == list(trees.predict(inputs))


def with_relu():
    model = Net()
    model.net[1] = nn.ReLU()
    return model


def test_what_cannot_be_loaded_or_saved_rightly_is_refused():
    ol.Ensemble(members()).save("saved.pt")
    with pytest.raises(TypeError, match=r"Ensemble.load\(path, Net\)"):
        ol.Ensemble.load("saved.pt")
    for other in (partial(Net, hidden=5), with_relu):
        with pytest.raises(ValueError, match="builds another network"):
            ol.Ensemble.load("saved.pt", other)
    torch.save(Net(), "pickled.pt")
    with pytest.raises(ValueError, match="not written by this package"):
        ol.Ensemble.load("pickled.pt", Net)
    coded = make_pipeline(FunctionTransformer(copy.copy), LogisticRegression()).fit(*table())
    with pytest.raises(ValueError, match="cannot be stored without code"):
        ol.Ensemble([coded]).save("saved.pt")
    assert len(ol.Ensemble.load("saved.pt", Net)) == 3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ol.Ensemble([]), "needs fitted modules"),
        (lambda: ol.Ensemble([nn.Linear(6, 3)]), "Pass task="),
        (lambda: ol.Ensemble(members(Regressor), "vote"), "does not suit a regression"),
        (lambda: ol.Ensemble(members(), weights=[1, 2]), "`weights` must be 3 numbers"),
        (lambda: ol.Ensemble([Net(), Net(classes=4)])(INPUTS), "differ in shape"),
    ],
)
def test_bad_input_is_refused_with_its_cause(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
