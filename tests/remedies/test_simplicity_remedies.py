"""The parts of `frr`, `adversarial-head`, `distil`, `daft`, `ensemble` and `swad`."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import special
from torch import nn

import cuecheck
from cuecheck.engine.loading import check_images
from cuecheck.models import heads
from cuecheck.models.builtin import SmallCnn
from cuecheck.models.heads import ensemble_of
from cuecheck.models.saved import save_model
from cuecheck.remedies import baselines, distillation, frr
from cuecheck.training import loop as fitting
from cuecheck.training.adversarial import HeadUnderAttack, attacked
from cuecheck.training.fit import fit
from cuecheck.training.objective import NewHead, Objective, TrainableModel
from cuecheck.training.schedule import Schedule

import helpers


@pytest.fixture(scope="module")
def data():
    return helpers.striped_images(8)


def small(seed=0, classes=3):
    torch.manual_seed(seed)
    return cuecheck.Classifier(SmallCnn(classes, width=2), size=32)


class Rows:
    """A step that holds its inputs."""

    def __init__(self, inputs, labels):
        self.inputs, self.labels, self.index = lambda: inputs, labels, torch.arange(len(labels))
        self.whole = lambda values: values


def weight_of_copies(strength, norm):
    """Two equally good features, the first copied five times: its total weight over the other's."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(1000) % 2
    both = (2 * labels - 1)[:, None] + torch.rand(1000, 2, generator=generator) - 0.5
    step = Rows(both[:, [0, 0, 0, 0, 0, 1]], labels)
    student = TrainableModel(nn.Identity(), nn.Linear(6, 2))
    objective = frr.HeadReconstructionLoss(strength, norm, "logits", 500)
    objective.start(student)
    groups = [{"params": student.parameters(), "weight_decay": 1e-3}]
    optimiser = torch.optim.Adam([*groups, {"params": objective.parameters()}], 0.01)
    for _ in range(500):
        optimiser.zero_grad()
        objective(student, step).backward()
        optimiser.step()
    difference = student.head.weight[1] - student.head.weight[0]
    return (difference[:5].sum() / difference[5]).item()


def test_frr_weighs_a_copied_feature_like_a_single_one():
    assert weight_of_copies(0, math.inf) > 3.5
    assert weight_of_copies(1, math.inf) == pytest.approx(1, abs=0.15)


def test_frr_without_its_penalty_is_plain_head_retraining(data):
    def head(objective):
        fitted = fit(model, objective, data, Schedule(20, 8, layers="head"), helpers.quiet_run())
        return fitted.model.module.head.weight

    model = small()
    plain = head(NewHead())
    assert torch.equal(head(frr.HeadReconstructionLoss(0, math.inf, "logits", 20)), plain)
    assert not head(frr.HeadReconstructionLoss(1, math.inf, "logits", 20)).allclose(plain)


def test_the_reconstruction_error_is_hand_worked_and_blind_to_the_mean_logit():
    objective = frr.ReconstructionLoss(1, math.inf, "logits", 1)
    objective.start(TrainableModel(nn.Identity(), nn.Linear(2, 2)))
    objective.decoder.weight.data = torch.tensor([[0.0, 1.0], [0.0, 0.0]])
    features, logits = torch.tensor([[0.0, 7.0], [2.0, -7.0]]), torch.tensor([[0, 0], [0, 4.0]])
    # The spread is 5, so the targets are ±(0.2, −1.4). The decoder gives (0, 0) and (2, 0).
    assert objective.error(features, logits).item() == pytest.approx((1.4 + 1.8) / 2)
    assert objective.error(features, logits + 9).item() == pytest.approx(1.6)


def test_frrs_second_stage_moves_the_features_and_not_the_head(data):
    model, objective = small(), frr.BodyReconstructionLoss(1, math.inf, "probabilities", 3)
    tuned = fit(model, objective, data, Schedule(3, 8), helpers.quiet_run()).model.module
    assert torch.equal(tuned.head.weight, model.module.head.weight)
    assert not torch.equal(tuned.body[0].weight, model.module.body[0].weight)
    assert all(weight.requires_grad for weight in tuned.parameters())


def test_an_l2_attack_on_a_linear_model_goes_straight_down_its_weights():
    weights, images = torch.randn(48), torch.full((2, 3, 4, 4), 0.5)
    labels = torch.tensor([0, 1])
    moved = attacked(
        lambda x: heads.as_logits(x.flatten(1) @ weights[:, None]), images, labels, 0.3, 3, "l2"
    )
    expected = 0.3 * weights / weights.norm() * torch.tensor([[1.0], [-1.0]])
    torch.testing.assert_close((moved - images).flatten(1), expected)


class TwoLevels(nn.Module):
    """Its features are the mean red, magnified a hundredfold, and the mean green."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 2, bias=False)
        self.head.weight.data = torch.tensor([[-1.0, -1.0], [1.0, 1.0]])

    def forward(self, images):
        return self.head((images.mean((2, 3))[:, :2] - 0.5) * images.new_tensor([100, 4]))


def test_a_head_under_attack_gives_up_the_fragile_feature(tmp_path):
    for label, colour in enumerate([(125, 64), (130, 191)]):
        (tmp_path / str(label)).mkdir()
        for blue in range(2):
            Image.new("RGB", (32, 32), (*colour, blue)).save(tmp_path / str(label) / f"{blue}.png")
    model, data = cuecheck.Classifier(TwoLevels(), size=32), cuecheck.load_images(tmp_path)
    data, _ = check_images(data, False, (run := helpers.quiet_run()).cache, run.progress)
    schedule = Schedule(60, 4, 0.1, layers="head")

    def fragile_over_sturdy(objective):
        weight = fit(model, objective, data, schedule, helpers.quiet_run()).model.module.head
        fragile, sturdy = (weight.weight[1] - weight.weight[0]).tolist()
        return fragile / sturdy

    assert fragile_over_sturdy(Objective()) == pytest.approx(1, abs=0.1)
    assert abs(fragile_over_sturdy(HeadUnderAttack(0.05, 2, "linf", 1.0))) < 0.1


def test_distillation_matches_scipy_and_ignores_outputs_that_the_teacher_lacks():
    targets = distillation.as_outputs(
        torch.tensor([[2.0, -1.0], [0.0, 3.0]]), np.array([0, 1]), np.array([2, 0]), 3
    )
    assert targets.tolist() == [[-1, -math.inf, 2], [3, -math.inf, 0]]
    logits = torch.tensor([[0.5, 1.0, -2.0], [1.0, 0.0, 0.0]])
    loss = distillation.DistillationLoss(targets, 4.0)(
        lambda inputs: inputs, Rows(logits, torch.zeros(2))
    )
    wanted, given = (special.softmax(side.numpy() / 4, 1) for side in (targets, logits))
    assert loss.item() == pytest.approx(16 * special.rel_entr(wanted, given).sum(1).mean())


def test_daft_learns_from_the_robust_head_only_where_it_is_right():
    robust, standard = torch.tensor([[2.0, 0], [2, 0]]), torch.tensor([[9.0, 0], [0, 9]])
    mixed = distillation.right_or_standard(robust, standard, torch.tensor([0, 1]))
    assert mixed.tolist() == [[2, 0], [0, 9]]


def test_two_teacher_heads_share_one_pass(data):
    class Holding:
        train, run = data, helpers.quiet_run()

    first = small()
    second = heads.with_head(first, "head", nn.Linear(8, 3))
    with Holding.run.meter() as cost:
        found = distillation.logits_of_heads([first, second], Holding)
    assert cost.forward_images == len(data)
    images = Holding.run.images(data, first.spec)
    torch.testing.assert_close(found, [first(images).detach(), second(images).detach()])


def mitigated(data, remedies, model=None, **given):
    return cuecheck.mitigate(
        model or small(),
        data,
        val=helpers.striped_images(4, seed=1),
        test=helpers.striped_images(4, seed=2),
        remedies=remedies,
        probes=["colour"],
        settings={"train": {"steps": 2, "batch_size": 8}, **given},
        quiet=True,
    )


def test_a_separate_teacher_is_trained_once_for_all_who_name_it(data, monkeypatch):
    trained, optimise = [], fitting.Loop._optimise
    monkeypatch.setattr(
        fitting.Loop, "_optimise", lambda *a: trained.append(a[0].title) or optimise(*a)
    )
    names = ["distil", "daft", "frr-daft"]
    rows = mitigated(data, names, **{name: {"teacher": "builtin:small-cnn"} for name in names}).rows
    stages = {name: [stage.name for stage in rows[name].training.stages] for name in names}
    assert stages == {
        "distil": ["teacher", "training"],
        "daft": ["teacher", "robust head", "training"],
        "frr-daft": ["teacher", "robust head", "student", "head", "training"],
    }
    assert [sum(title.endswith(s) for title in trained) for s in ("teacher", "robust head")] == [
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("remedy", "given", "message"),
    [
        (
            "distil",
            {"distil.teacher": "nothing"},
            "teacher cannot be used. 'nothing' does not name",
        ),
        ("daft", {"daft.teacher_weights": "a.pt"}, "Set teacher too"),
        ("daft", {"daft.norm": "linf", "daft.epsilon": 8}, "write 8/255"),
        ("adversarial", {"train.layers": "last-stage"}, "only the last stage"),
        ("frr", {"frr.finetune": True, "train.layers": "head"}, '"train.layers": "all"'),
    ],
)
def test_bad_settings_are_refused_before_training(data, monkeypatch, remedy, given, message):
    monkeypatch.delattr(fitting.Loop, "_optimise")
    with pytest.raises(cuecheck.InputError, match=message):
        mitigated(data, [remedy], **given)


@pytest.mark.parametrize("remedy", ["frr", "adversarial-head", "daft", "frr-daft", "ensemble"])
def test_a_model_whose_features_cannot_be_reached_is_refused(data, monkeypatch, remedy):
    monkeypatch.delattr(fitting.Loop, "_optimise")
    headless = cuecheck.Classifier(nn.Sequential(nn.Conv2d(3, 3, 32), nn.Flatten()), size=32)
    with pytest.raises(cuecheck.InputError, match=r"ends in an nn\.Linear"):
        cuecheck.mitigate(
            headless,
            data,
            test=helpers.striped_images(4, seed=2),
            remedies=[remedy],
            probes=["colour"],
        )


def test_an_ensemble_gives_its_members_mean_logits_and_reloads(tmp_path):
    members = [small(seed) for seed in range(2)]
    whole, images = ensemble_of(members, same_features=False), members[0].fixed_input()
    expected = torch.stack([member(images) for member in members]).mean(0)
    torch.testing.assert_close(whole(images), expected)
    assert save_model(whole, tmp_path) is None
    again = cuecheck.load_model(tmp_path)
    torch.testing.assert_close(again(images), expected)
    assert heads.find_head(again) == "head"


def test_a_further_member_starts_from_the_same_values_in_other_places():
    model = small()
    before = copy.deepcopy(model.module.body[3].weight)
    other = baselines.redrawn(model, 1).module.body[3].weight
    assert torch.equal(model.module.body[3].weight, before)
    assert not torch.equal(other, before)
    assert torch.equal(other.flatten().sort().values, before.flatten().sort().values)


def averaged_segments(losses):
    valley = baselines.LossValley(len(losses) + 1, settle=3, patience=2, tolerance=1.3)
    for segment, loss in zip(torch.eye(len(losses)), losses, strict=True):
        valley.add(torch.cat([segment, torch.ones(1)]), loss)
    chosen = valley.total()[:-1].nonzero()[:, 0].tolist()
    assert not valley.found or valley.before == chosen[0]
    return chosen


def test_swads_valley_is_hand_worked():
    # It starts at 1.0, so the threshold is 1.43. One loss above that is forgiven, and two are not.
    assert averaged_segments([3, 2, 1.0, 1.1, 1.2, 1.5, 1.4, 1.5, 1.6, 0.1]) == [2, 3, 4, 5, 6]
    assert averaged_segments([5, 4, 3, 2]) == [3]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([1.0, 2.0, 4.0, 8.0]), min_size=1, max_size=14))
def test_swads_running_sums_agree_with_looking_back_at_every_loss(losses):
    starts = [i for i in range(len(losses) - 2) if losses[i] == min(losses[i : i + 3])]
    expected = [len(losses) - 1]
    if starts:
        high = [loss > 1.3 * np.mean(losses[starts[0] : starts[0] + 3]) for loss in losses]
        ends = [i for i in range(starts[0], len(losses) - 1) if high[i] and high[i + 1]]
        expected = list(range(starts[0], min([*ends, len(losses)])))
    assert averaged_segments(losses) == expected


def test_swad_averages_every_step_remeasures_norms_and_resumes(data, tmp_path, monkeypatch):
    class Watched(baselines.WeightAveraging):
        def after_step(self, student, step, done, validation_loss):
            if done == stop:
                raise KeyboardInterrupt
            seen[done] = student.body.module.module.body[3].weight.detach().clone()
            super().after_step(student, step, done, lambda: validation_loss() * 0 + losses[done])

    def trained():
        objective, run = Watched(baselines.Swad(segment=2), 8), helpers.quiet_run(cache=tmp_path)
        return fit(small(), objective, data, Schedule(8, 24), run, val=data, key="swad")

    monkeypatch.setattr("cuecheck.engine.resuming.SAVE_SECONDS", 0)
    losses, seen, stop = {2: 2.0, 4: 1.0, 6: 1.1, 8: 1.2}, {}, 6
    with pytest.raises(KeyboardInterrupt):
        trained()
    stop = None
    fitted = trained()
    body = fitted.model.module.body
    torch.testing.assert_close(body[3].weight, torch.stack([seen[n] for n in range(3, 9)]).mean(0))
    first_maps = body[0](helpers.quiet_run().images(data, fitted.model.spec))
    torch.testing.assert_close(body[1].running_mean, first_maps.mean((0, 2, 3)))
    assert fitted.notes == trained().notes == ["The weights of steps 3 to 8 were averaged."]


def test_averaging_leaves_frozen_norms_and_a_fixed_head_as_they_were(data):
    model, inner = small(), frr.BodyReconstructionLoss(1, math.inf, "probabilities", 3)
    model.module.body[1].running_mean += 0.1
    objective = baselines.WeightAveraging(baselines.Swad(), 3, inner)
    schedule = Schedule(3, 8, norms="frozen")
    tuned = fit(model, objective, data, schedule, helpers.quiet_run(), val=data).model.module
    assert torch.equal(tuned.body[1].running_mean, model.module.body[1].running_mean)
    assert torch.equal(tuned.head.weight, model.module.head.weight)
    assert not torch.equal(tuned.body[0].weight, model.module.body[0].weight)
    assert tuned.head.weight.requires_grad
    assert inner.decoder.weight.any()


def test_averaging_keeps_the_norms_that_a_network_freezes_itself(data):
    class Frozen(nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(False)

    model = small()
    model.module.body[1].__class__ = Frozen
    model.module.body[1].running_var.fill_(0.4)
    objective = baselines.WeightAveraging(baselines.Swad(), 3)
    tuned = fit(model, objective, data, Schedule(3, 8), helpers.quiet_run(), val=data).model.module
    assert (tuned.body[1].running_var == 0.4).all()
    assert (tuned.body[4].num_batches_tracked, tuned.body[4].momentum) == (50, 0.1)


def test_an_averaged_student_is_not_recalled_for_another_teacher(data):
    def student(targets):
        loss = distillation.DistillationLoss(targets.expand(len(data), 3), 4.0)
        objective = baselines.WeightAveraging(baselines.Swad(), 1, loss)
        return fit(small(), objective, data, Schedule(1, 8), run, val=data, key="daft").model.module

    run, (one, other, _) = helpers.quiet_run(), 9 * torch.eye(3)
    assert not torch.equal(student(one).head.bias, student(other).head.bias)


@pytest.mark.parametrize(("pretrained", "strength"), [(True, 0.1), (False, 1.0)])
def test_frr_and_daft_average_and_pull_gently_if_pretrained(
    data, monkeypatch, pretrained, strength
):
    model, strengths, start = small(), set(), frr.ReconstructionLoss.start
    model.module.body[1].running_mean += 0.1 * pretrained
    monkeypatch.setattr(
        frr.ReconstructionLoss, "start", lambda *a: strengths.add(a[0].strength) or start(*a)
    )
    train = {"steps": 2, "batch_size": 8, "layers": "last-stage", "head": "new"}
    row = mitigated(data, ["frr-daft"], model, train=train).rows["frr-daft"]
    assert strengths == {strength}
    assert sum("averaged" in note for note in row.training.notes) == 2 * pretrained
    assert row.training.stages[-1].layers == "last-stage"
