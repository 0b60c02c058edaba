import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from torch import nn
from torch.nn import functional

import cuecheck
from cuecheck import InputError, plugins
from cuecheck.cues.colour.remedies import RandomColour
from cuecheck.cues.scene import remedies
from cuecheck.data.groups import equal_rows, equal_weights
from cuecheck.models import heads
from cuecheck.remedies import lle, mixing
from cuecheck.remedies.groups import LffLoss, WorstGroupLoss, scale_gradient, weights_and_loss
from cuecheck.results.record import TrainingRecord
from cuecheck.synthetic.planted import Tint
from cuecheck.training import augmentation
from cuecheck.training.adversarial import RobustHead
from cuecheck.training.augmentation import Edited
from cuecheck.training.feeds import Sampling
from cuecheck.training.fit import fit
from cuecheck.training.loop import TrainingError
from cuecheck.training.objective import Objective, TrainableModel
from cuecheck.training.schedule import Schedule

import helpers

SHORT = Schedule(steps=12, batch_size=8)


@pytest.fixture
def model():
    layers = nn.Conv2d(3, 4, 5, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)
    return cuecheck.Classifier(nn.Sequential(*layers, nn.Linear(196, 3)), size=32)


@pytest.fixture(scope="module")
def data():
    return helpers.striped_images(10)


def test_plain_training_is_a_hand_written_loop(model, data):
    model.module[4].p = 0
    ours = fit(model, Objective(), data, SHORT, helpers.quiet_run()).model
    theirs, batch = model.module.train(), data.load(range(30), model.spec)
    optimiser = torch.optim.AdamW(theirs.parameters(), weight_decay=0.01)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, 12)
    for _, rows in zip(range(12), Sampling().batches(30, 8, 0), strict=False):
        optimiser.zero_grad()
        functional.cross_entropy(theirs(batch.images[rows]), batch.labels[rows]).backward()
        optimiser.step()
        cycle.step()
    torch.testing.assert_close(ours.module[5].weight, theirs[5].weight, atol=1e-4, rtol=0)


class Interrupted(WorstGroupLoss):
    def __init__(self, data, at):
        super().__init__(data.table["label"], 0.5)
        self.at, self.calls = at, 0

    def forward(self, student, step):
        self.calls += 1
        if self.calls == self.at:
            raise KeyboardInterrupt
        return super().forward(student, step)


@pytest.mark.parametrize("layers", ["all", "head"])
def test_an_interrupted_run_resumes_to_the_same_weights(model, data, layers, monkeypatch):
    monkeypatch.setattr("cuecheck.engine.resuming.SAVE_SECONDS", 0)
    schedule = dataclasses.replace(SHORT, layers=layers, select="accuracy")

    def trained(objective, run):
        return fit(model, objective, data, schedule, run, val=data, key="test")

    whole, run = trained(Interrupted(data, 0), helpers.quiet_run()), helpers.quiet_run(cache=True)
    with pytest.raises(KeyboardInterrupt):
        trained(Interrupted(data, 8), run)
    for calls in (5, 0):
        resumed = trained(rest := Interrupted(data, 0), run)
        assert (rest.calls, resumed.step) == (calls, whole.step)
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_selection_keeps_the_best_check(model, data):
    class Relapsing(Objective):
        calls = 0

        def forward(self, student, step):
            self.calls += 1
            return super().forward(student, step) * (1 if self.calls <= 40 else -1)

    schedule = Schedule(80, 30, 0.02, shape="constant", layers="head", select="accuracy")
    best, last = (
        fit(model, Relapsing(), data, s, run := helpers.quiet_run(), val=data)
        for s in (schedule, dataclasses.replace(schedule, select="last"))
    )
    right = [
        (run.predict(f.model, data)["prediction"] == data.table["label"]).mean()
        for f in (best, last)
    ]
    assert best.step < last.step == 80
    assert right[0] > right[1] + 0.2


def test_a_second_head_runs_no_image_through_the_body(model, data):
    run, costs = helpers.quiet_run(cache=True), []
    for objective in (Edited(RandomColour(), 0.5), Objective(), Edited(RandomColour(), 0.9)):
        before = run.seconds_in_model
        fit(model, objective, data, dataclasses.replace(SHORT, layers="head"), run, seed=len(costs))
        costs.append(run.seconds_in_model > before)
    assert costs == [True, False, False]


def test_matching_the_starting_model_moves_edited_logits_towards_its_own(model, data):
    run, edit, batch = helpers.quiet_run(), Tint((0.3, 0, -0.3)), data.load(range(30), model.spec)
    trained = fit(
        model, augmentation.SelfDistillation(edit), data, Schedule(150, 30, layers="head"), run
    ).model
    before, after = (
        (one(run.edited(batch, edit).images) - model(batch.images)).var(1).mean()
        for one in (model, trained)
    )
    assert after < before / 3


def test_one_logit_is_restrained_like_the_two_that_it_stands_for():
    def loss(rows):
        student = TrainableModel(nn.Identity(), nn.Linear(2, len(rows), bias=False))
        objective = augmentation.SelfDistillation(None, edited_weight=0, restraint=1)
        nn.init.zeros_(student.head.weight)
        objective.start(student)
        student.head.weight.data = torch.tensor(rows)
        features = torch.tensor([[0.0, 1.0], [0.0, -1.0]])  # which the change does not reach
        return objective(student, SimpleNamespace(inputs=lambda edits=(): features)).item()

    assert loss([[2.0, 0.0]]) == loss([[-1.0, 0.0], [1.0, 0.0]]) == pytest.approx(2 / 3)


def test_the_joint_head_of_lle_borrows_from_other_classes_too(model, data):
    swaps = remedies.Recompose(None, True), remedies.Recompose(None, False, ("sign",))
    context = SimpleNamespace(
        record=TrainingRecord(remedy="lle"), train=data, fit=lambda _, loss, **__: loss.edits
    )
    given = [augmentation.Augmentation("scene", swap) for swap in swaps]
    assert lle.fit_ensemble(model, given, context, other_class=True) == tuple(
        remedies.Recompose(None, background, regions, other_class=True)
        for background, regions in ((True, ()), (False, ("sign",)), (True, ("sign",)))
    )


def test_a_diverged_loss_says_so(model, data):
    with pytest.raises(TrainingError, match=r"diverged.*train\.learning_rate"):
        fit(
            model,
            Objective(),
            data,
            dataclasses.replace(SHORT, learning_rate=1e30),
            helpers.quiet_run(),
        )


@pytest.mark.parametrize(("outputs", "ending"), [(3, nn.Softmax(1)), (1, nn.Sigmoid())])
def test_a_head_is_found_before_a_closing_softmax(outputs, ending):
    layers = nn.Flatten(), nn.Linear(3072, 5), nn.ReLU(), nn.Linear(5, outputs), ending
    model = cuecheck.Classifier(nn.Sequential(*layers), size=32)
    assert heads.find_head(model) == "3"
    assert heads.body_of(model, "3")(model.fixed_input()).shape == (4, 5)
    assert heads.find_head(helpers.stripe_model()) is None


@given(st.lists(st.integers(1, 10), min_size=1, max_size=3))
def test_groups_come_out_equal(data, sizes):
    groups = np.repeat(range(len(sizes)), sizes)
    rows = equal_rows(data.select(range(len(groups))), groups, groups >= 0, 0)
    assert np.bincount(groups[rows]).tolist() == [min(sizes)] * len(sizes)
    np.testing.assert_allclose(np.bincount(groups, equal_weights(groups, groups >= 0)), 1)


def test_a_blank_attribute_makes_no_group_of_its_own(data):
    groups = np.array([0] * 4 + [1] * 3 + [2])
    assert np.bincount(
        groups[equal_rows(data.select(range(8)), groups, groups < 2, 0)]
    ).tolist() == [3, 3]
    assert equal_weights(groups, groups < 2)[-1] == pytest.approx(2 / 7)


def test_dropout_is_in_the_cache_key_and_frozen_layers_stay(model, data):
    run, weights = helpers.quiet_run(cache=True), []
    model.module[0].requires_grad_(False)
    for model.module[4].p in (0.0, 0.9):
        trained = fit(model, Objective(), data, SHORT, run, key="same").model.module
        assert torch.equal(trained[0].weight, model.module[0].weight)
        weights.append(trained[5].weight)
    assert not torch.equal(*weights)


def test_edits_stay_in_full_precision(model, data):
    run = helpers.quiet_run(precision="bf16")
    trained = fit(model, Edited(RandomColour(), 0.5), data, Schedule(2, 8), run).model
    assert not torch.equal(trained.module[5].weight, model.module[5].weight)


def test_a_head_may_have_two_names_and_be_asked_its_size():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(3072, 2)
            self.net = nn.Sequential(self.fc)

        def forward(self, x):
            return self.net(x.reshape(-1, self.fc.in_features))

    model = cuecheck.Classifier(Twice(), size=32)
    assert heads.body_of(model, heads.find_head(model))(model.fixed_input()).shape == (4, 3072)


def test_group_dro_matches_a_hand_worked_step():
    objective = WorstGroupLoss(np.array([0, 0, 1, 2]), step_size=np.log(2))
    loss = objective.weighted(torch.tensor([1.0, 3.0, 1.0]), torch.tensor([0, 0, 1]))
    # Mean losses of 2, 1 and 0 (absent) give weights in the ratio 4 : 2 : 1.
    assert objective.weights.tolist() == pytest.approx([4 / 7, 2 / 7, 1 / 7])
    assert loss.item() == pytest.approx(10 / 7)


def test_the_jensen_shannon_divergence_is_scipys():
    logits = torch.randn(2, 1, 5)
    expected = jensenshannon(*logits[:, 0].softmax(1)) ** 2
    assert mixing.jensen_shannon(logits).item() == pytest.approx(expected, rel=1e-4)


def test_a_counterfactual_of_two_classes_gets_the_other_label():
    logits, labels = torch.randn(6, 2), torch.tensor([0, 1] * 3)
    torch.testing.assert_close(
        remedies.not_the_label(logits, labels), functional.cross_entropy(logits, 1 - labels)
    )


def test_eiils_split_is_where_its_optimiser_goes():
    logits, labels = 2 * torch.randn(40, 3), torch.randint(3, (40,))
    scale = torch.ones(40, 1, requires_grad=True)
    functional.cross_entropy(logits * scale, labels, reduction="sum").backward()
    slopes = scale_gradient(logits, labels)
    torch.testing.assert_close(slopes, scale.grad[:, 0])
    soft = torch.randn(40, requires_grad=True)
    optimiser = torch.optim.Adam([soft], 0.2, maximize=True)
    for _ in range(200):
        optimiser.zero_grad()
        sum((side * slopes).mean() ** 2 for side in (soft.sigmoid(), 1 - soft.sigmoid())).backward()
        optimiser.step()
    assert len(((soft > 0) == (slopes > 0)).unique()) == 1


def test_lff_weights_match_hand_worked_ones():
    objective, rows = LffLoss(np.array([0, 0]), 0.7), torch.tensor([0, 1])
    first = objective.difficulty(torch.tensor([[4.0, 1.0], [1.0, 1.0]]), rows)
    assert first.tolist() == pytest.approx([1 / 2, 0.25 / 1.25])
    # The second image's biased average moves to 0.7 × 1 + 0.3 × 11 = 4.
    assert objective.difficulty(torch.tensor([[11.0], [1.0]]), rows[1:]).item() == pytest.approx(
        0.5
    )


def test_debian_stresses_the_worse_half():
    right, sides = torch.tensor([0.9, 0.9, 0.4, 0.4]), torch.tensor([1.0, 1.0, 0.0, 0.0])
    weights, loss = weights_and_loss(right, sides, torch.zeros(4, dtype=torch.long))
    assert weights.tolist() == [1, 1, 2, 2]
    assert loss.item() == pytest.approx(-np.log(0.5), abs=1e-4)


def test_training_under_attack_is_refused_only_if_attacks_are_allowed():
    probes = {name: plugins.plugins("probe")[name].build() for name in ("attacks", "colour")}
    RobustHead().check_attack(SimpleNamespace(probes=probes, allowed={"colour"}))
    with pytest.raises(InputError, match="remove attacks"):
        RobustHead().check_attack(SimpleNamespace(probes=probes, allowed={"attacks"}))
