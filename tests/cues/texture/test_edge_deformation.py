import copy
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck.core.errors import InputError
from cuecheck.cues.texture import edge_generator, remedies
from cuecheck.cues.texture.edge_generator import Deformation, EdgeExtractor
from cuecheck.cues.texture.remedies import EdgeDeformation
from cuecheck.results.record import TrainingRecord
from cuecheck.training import fit as fitting
from cuecheck.training.context import Context
from cuecheck.training.feeds import PixelFeed
from cuecheck.training.loop import TrainingError
from cuecheck.training.objective import Step
from cuecheck.training.schedule import AdamSchedule, Schedule

import helpers

SHORT = Schedule(steps=3, batch_size=8)
SIZE = 29, 35  # neither square nor a multiple of the stride
EXTRACTOR = EdgeExtractor(0.3, informative=True)


@pytest.fixture(scope="module")
def data():
    return helpers.striped_images(4, SIZE)


def classifier(size=SIZE):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return cuecheck.Classifier(nn.Sequential(*layers, nn.Linear(4, 3)), size=size)


def context_for(remedy, data, run=None, allowed=(), **changes):
    record = TrainingRecord(remedy="edge-deformation", settings=dataclasses.asdict(remedy))
    schedule = dataclasses.replace(SHORT, **changes)
    run = run or helpers.quiet_run()
    return Context(data, None, schedule, frozenset(allowed), run, record, None, None, {})


def trained(data, run=None, schedule=(), **settings):
    """The model's weights as one vector, and the record."""
    remedy, model = EdgeDeformation(width=2, **settings), classifier()
    context = context_for(remedy, data, run, **dict(schedule))
    fitted = remedy.apply(model, context, context.run)
    return nn.utils.parameters_to_vector(fitted.parameters()), context.record


def new_gan():
    return edge_generator.EdgeGan(EXTRACTOR, 2, True, 1000, 3, 3)


def first_step(data):
    feed = PixelFeed(data, classifier().spec, helpers.quiet_run(), torch.channels_last)
    return Step(feed, np.arange(8), 0)


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


def test_every_setting_changes_the_model_and_stage_one_is_shared(data, monkeypatch):
    run, steps = helpers.quiet_run(), counting(monkeypatch, edge_generator.EdgeGan, "forward")
    usual, record = trained(data, run)
    assert [(s.name, s.steps, s.extra) for s in record.stages] == [
        ("generator", 3, True),
        ("training", 3, False),
    ]
    assert record.edits == ["texture"]
    second_stage = {"mode": "offline", "strength": 0, "grid": 2, "real": 0, "edge_weight": 0}
    for name, value in (*second_stage.items(), ("pgd_steps", 1), ("generator", "none")):
        assert not torch.equal(trained(data, run, **{name: value})[0], usual), name
    assert len(steps) == 3
    first_stage = {"edges": "canny", "floor": 2, "generator": "pix2pix", "pixel_weight": 0}
    first_stage["standardise"] = False
    for name, value in first_stage.items():
        assert not torch.equal(trained(data, run, **{name: value})[0], usual), name
    assert len(steps) == 3 * 6


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_a_head_alone_can_be_trained(data, mode):
    before = nn.utils.parameters_to_vector(classifier().parameters())
    changed = trained(data, schedule={"layers": "head"}, mode=mode)[0][-len(before) :] != before
    assert changed[-15:].all()
    assert not changed[:-15].any()


@pytest.mark.parametrize(
    ("owner", "name"), [(edge_generator.EdgeGan, "forward"), (remedies.Online, "drawn")]
)
def test_either_stage_resumes_to_the_same_model(data, monkeypatch, owner, name):
    whole, run = trained(data)[0], helpers.quiet_run()
    monkeypatch.setattr("cuecheck.engine.resuming.SAVE_SECONDS", 0)
    calls, original = [], getattr(owner, name)

    def interrupted(*given):
        calls.append(given)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return original(*given)

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        trained(data, run)
    assert torch.equal(trained(data, run)[0], whole)
    assert len(calls) == 4


def test_a_cached_pipeline_has_the_generator_of_stage_two(data):
    run = helpers.quiet_run()
    assert torch.equal(trained(data, run)[0], trained(data, run)[0])


@pytest.mark.parametrize("settings", [{"pipeline": False}, {"generator": "none"}])
def test_as_an_augmentation_it_leaves_the_classifier_alone(data, settings):
    weights, record = trained(data, **settings)
    assert len(weights) == len(nn.utils.parameters_to_vector(classifier().parameters()))
    assert not record.notes
    assert not torch.equal(trained(data, pgd_steps=1, **settings)[0], weights)


@pytest.mark.parametrize("layers", ["all", "head"])
def test_validation_scores_the_whole_pipeline(data, monkeypatch, layers):
    remedy, seen = EdgeDeformation(width=2), []
    context = context_for(remedy, data, steps=1, select="accuracy", layers=layers)

    def score(student, feed, schedule):
        seen.append(student(Step(feed, np.arange(8), 0).inputs()).detach())
        return 1.0

    monkeypatch.setattr(fitting, "validation_score", score)
    fitted = remedy.apply(classifier(), dataclasses.replace(context, val=data), context.run)
    torch.testing.assert_close(seen[0], fitted(first_step(data).batch.images))


def test_a_network_that_cannot_be_traced_is_refused_only_as_a_pipeline(data):
    class Branching(nn.Module):
        def forward(self, images):
            return images if images.sum() > 0 else -images

    model = cuecheck.Classifier(nn.Sequential(Branching(), classifier().module), size=SIZE)
    context = context_for(EdgeDeformation(), data)
    EdgeDeformation(pipeline=False).check(model, context, context.run)
    with pytest.raises(InputError, match=r"cannot be traced.*pipeline=false"):
        EdgeDeformation().check(model, context, context.run)


def test_offline_draws_each_copy_once_and_gives_it_back(data, tmp_path, monkeypatch):
    step, settings = (
        first_step(data),
        remedies.BatchSettings(Deformation(0.1, 4), 0, 0, 0.1),
    )
    generated = counting(monkeypatch, edge_generator.EdgeGan, "generate")
    with (tmp_path / "copies").open("w+b") as file:
        offline = remedies.Offline(new_gan(), settings, 2, 0, file)
        seen = torch.stack(
            [offline.drawn(Step(step.feed, step.rows, seed), step.rows)[0] for seed in range(20)]
        )
    assert sum(len(given.edges) for _, given in generated) == 8 * 2
    for image in range(8):
        assert len(seen[:, image].unique(dim=0)) == 2
    gaps = torch.cdist(seen[0].flatten(1), seen[1:].flatten(2)).amin(0)
    assert (gaps.argmin(1) == torch.arange(8)).all()


def test_in_stage_two_the_generator_learns_at_its_own_rate(data):
    model, learner = classifier(), new_gan()
    before = copy.deepcopy(learner.generator.pixels.weight)
    online = remedies.Online(
        learner, remedies.BatchSettings(Deformation(0.1, 4), 0.25, 0, 0.1), 1, 1
    )
    schedule = Schedule(1, 8, learning_rate=0.5, optimiser="sgd", shape="constant")
    fitting.fit(model, online, data, schedule, helpers.quiet_run())
    moves = (learner.generator.pixels.weight - before).abs()
    torch.testing.assert_close(moves, torch.full_like(moves, 1e-4), rtol=0.01, atol=0)  # Adam's


def test_an_own_pace_falls_tenfold_at_its_cut():
    schedule, rates = AdamSchedule(0.1, cut=2), []
    optimiser = schedule.optimising([nn.Parameter(torch.zeros(1))])
    for step in range(4):
        schedule.set_learning_rate(optimiser, step)
        rates.append(optimiser.param_groups[0]["lr"])
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01])


def test_one_backward_pass_gives_each_network_its_own_gradient(data):
    learner = new_gan().eval()  # which holds the spectral norms still
    learner.pixel_weight = 0
    generator, critic = learner.generator, learner.discriminator
    given = EXTRACTOR(first_step(data).batch.images)
    generated = learner.generate(given)
    learner.shared_loss(given, generated)[0].backward(retain_graph=True)
    real, fake = critic(given.images).realism, critic(generated).realism
    hinge = (1 - real).clamp(min=0).mean() + (1 + fake).clamp(min=0).mean()
    for loss, weight in ((hinge, next(critic.parameters())), (-fake.mean(), generator.pixels.bias)):
        (expected,) = torch.autograd.grad(loss, weight, retain_graph=True)
        assert expected.any()
        torch.testing.assert_close(weight.grad, expected)


@pytest.mark.parametrize("size", [(16, 16), (17, 41), (50, 23)])
@pytest.mark.parametrize("textured", [True, False])
def test_the_generator_keeps_any_size_and_draws_each_image_alone(size, textured):
    generator, given = edge_generator.Generator(2, textured), EXTRACTOR(torch.rand(3, 3, *size))
    generated = generator(given.edges, given.texture)
    assert generated.shape == (3, 3, *size)
    torch.testing.assert_close(generator(given.edges[:1], given.texture[:1]), generated[:1])
    assert torch.equal(generator(given.edges, 1 - given.texture), generated) != textured


def test_soft_edges_cover_cannys_and_little_else():
    images = torch.zeros(1, 3, 32, 32)
    images[..., 8:24, 8:24] = 0.5
    extractor = EdgeExtractor(0.3, informative=False)
    soft, hard = extractor.soft_edges(images), extractor(images).edges
    assert soft[hard == 1].min() > 0.95
    assert soft[nn.functional.max_pool2d(hard, 7, 1, 3) == 0].max() < 0.1


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda generated, texture: 0 * generated + 0.5, "nearly constant"),
        (lambda generated, texture: generated[:1].expand_as(generated), "nearly constant"),
        (lambda generated, texture: 0 * generated + texture, "with and without the edges"),
        (lambda generated, texture: generated * torch.nan, "diverged"),
    ],
)
def test_a_collapse_is_named_again_on_a_repeat(data, monkeypatch, fault, words):
    forward, run = edge_generator.Generator.forward, helpers.quiet_run()
    monkeypatch.setattr(
        edge_generator.Generator, "forward", lambda g, e, t: fault(forward(g, e, t), t)
    )
    for _ in range(2):
        with pytest.raises(TrainingError, match=words) as raised:
            trained(data, run)
        assert "generator collapsed" in str(raised.value)
        assert "pixel_weight" in str(raised.value)


def test_a_collapse_in_stage_two_is_caught(data, monkeypatch):
    def start(self, student):
        nn.init.constant_(self.gan.generator.pixels.bias, 50)

    monkeypatch.setattr(remedies.Online, "start", start)
    with pytest.raises(TrainingError, match="nearly constant"):
        trained(data)


@pytest.mark.parametrize(
    ("settings", "size", "options", "words"),
    [
        ({"grid": 10}, (29, 40), {}, "29x40 are too small"),
        ({}, SIZE, {"allowed": ["texture"]}, "--allow keeps"),
        ({"pgd_steps": 1}, SIZE, {"layers": "head"}, "train.layers=all"),
        ({"pgd_steps": 1, "pipeline": False}, SIZE, {"layers": "last-stage"}, "the last stage"),
        ({"edges": "canny", "floor": 4}, SIZE, {}, "No edges were found"),
    ],
)
def test_bad_input_is_refused_before_training(data, settings, size, options, words):
    remedy = EdgeDeformation(**settings)
    context = context_for(remedy, data, **options)
    with pytest.raises(InputError, match=words):
        remedy.check(classifier(size), context, context.run)
