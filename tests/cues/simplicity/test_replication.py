from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.stats.contingency import association, crosstab
from torch import nn

import cuecheck
from cuecheck.cues.simplicity import replication
from cuecheck.data.imageset import TensorImages
from cuecheck.models.builtin import SmallCnn
from cuecheck.report.answer import headlines, next_step
from cuecheck.synthetic.coloured import Coloured
from cuecheck.training.fit import fit
from cuecheck.training.objective import Objective
from cuecheck.training.schedule import Schedule

import helpers
import scenes

SHAPE, COLOUR, NOISE = range(3)  # the channel whose level tells each


class Copies(nn.Module):
    """Each feature copies one channel's level, but for a dead one. The head reads one channel."""

    def __init__(self, channels, reads):
        super().__init__()
        self.channels, self.head = list(channels), nn.Linear(len(channels) + 1, 1, bias=False)
        self.head.weight.data = torch.tensor([[c == reads for c in (*channels, None)]]).float()

    def forward(self, images):
        levels = images.mean((2, 3))[:, self.channels] - 0.5
        return self.head(nn.functional.pad(levels, (0, 1), value=0.3))


def model(channels=(COLOUR,) * 5 + (SHAPE, NOISE), reads=COLOUR):
    return cuecheck.Classifier(Copies(channels, reads), ("a", "b"), size=28)


def images(counts=(100, 100, 100, 100), **further):
    """`counts` are of a red, a yellow, b red and b yellow."""
    labels, colours = np.divmod(np.repeat(range(4), counts), 2)
    levels = np.stack([labels, colours, np.full(len(labels), 0.5)], 1) * 0.4 + 0.3
    levels += np.random.default_rng(0).uniform(-0.1, 0.1, levels.shape)
    pixels = torch.tensor(levels).float()[..., None, None].repeat(1, 1, 28, 28)
    attributes = {"colour": [("red", "yellow")[colour] for colour in colours]}
    attributes |= {name: list(map(value, labels, colours)) for name, value in further.items()}
    return TensorImages(pixels, torch.tensor(labels), ("a", "b"), attributes=attributes)


def audit(subject, data, **options):
    return cuecheck.audit(subject, data, probes=["replication"], quiet=True, **options)


def counts_of(found):
    counts = found.details["counts"]
    groups = counts["attributes"]["colour"], counts["label"], counts["neither"], counts["dead"]
    return [group["features"] for group in groups]


@pytest.mark.parametrize("seed", range(5))
def test_weighted_statistics_equal_scipys_on_repeated_rows(seed):
    random = np.random.default_rng(seed)
    two, four, repeats = (random.integers(low, high, 60) for low, high in ((0, 2), (0, 4), (1, 4)))
    features, logits = random.normal(size=(60, 3)) + four[:, None], random.normal(size=(60, 2))
    weights, rows = repeats / repeats.sum(), np.repeat(range(60), repeats)
    standard = replication.standardised(features, weights)
    for found, other in (
        (replication.correlation_ratios(standard, two, weights), two),
        (replication.output_correlations(standard, logits, weights), logits[:, 1] - logits[:, 0]),
    ):
        expected = stats.pearsonr(features[rows], other[rows, None]).statistic
        assert found == pytest.approx(abs(expected))
    ratio = 3 * stats.f_oneway(*(features[rows][four[rows] == v] for v in range(4))).statistic
    expected = np.sqrt(ratio / (ratio + len(rows) - 4))
    assert replication.correlation_ratios(standard, four, weights) == pytest.approx(expected)
    table = crosstab(two[rows], four[rows]).count
    assert replication.association(two, four, weights) == pytest.approx(association(table))


@pytest.mark.parametrize("seed", range(3))
def test_a_refitted_head_cannot_score_by_remembering_units(seed):
    random = np.random.default_rng(seed)
    units = np.repeat(range(60), 4)
    features, labels = random.normal(size=(60, 100))[units], units % 2
    folds = replication.deal_folds(units, labels, 5, seed)
    assert (stats.contingency.crosstab(folds, labels).count == 24).all()
    assert (replication.held_out_answers(features, labels, labels, folds) == labels).mean() < 0.7
    leaky = np.arange(240) % 5
    assert (replication.held_out_answers(features, labels, labels, leaky) == labels).all()


@pytest.mark.parametrize(
    ("subject", "counts", "own", "refit", "fix", "words"),
    [
        ({}, [5, 1, 1, 1], 0.5, 1, "works", "Use the remedy dfr"),
        ({"channels": [COLOUR] * 6 + [NOISE]}, [6, 0, 1, 1], 0.5, 0.5, "fails", "group-dro"),
        ({"reads": SHAPE}, [5, 1, 1, 1], 1, 1, "unneeded", "No fix is called for"),
    ],
)
def test_it_tells_what_the_backbone_holds_from_what_the_head_reads(
    subject, counts, own, refit, fix, words
):
    made = audit(model(**subject), images(), out="out")
    found, values = made.results["replication"], scenes.values(made.results["replication"])
    assert (counts_of(found), found.details["head_fix"], found.verdict) == (counts, fix, "measured")
    assert (values["own_accuracy"], values["readable:colour"]) == pytest.approx((own, 1))
    assert values["refit_accuracy"] == pytest.approx(refit, abs=0.07)
    follows = found.details["counts"]["attributes"]["colour"]["output_correlation"]
    assert follows == pytest.approx(0 if subject.get("reads") == SHAPE else 1, abs=0.05)
    page = Path("out/report.html").read_text("utf-8")
    assert words in page
    remedy = {"works": "['dfr']", "fails": "['group-dro']", "unneeded": "cuecheck.audit("}[fix]
    assert remedy in next_step(made).command
    assert page.count('<path class="ours"') == counts[0]


def test_weights_undo_a_link_between_colour_and_class():
    data = images((270, 30, 30, 270))
    found = audit(model([COLOUR] * 3), data)
    assert found.accuracy.value == pytest.approx(0.9)
    result = found.results["replication"]
    assert (scenes.values(result)["own_accuracy"], result.details["head_fix"]) == (0.5, "fails")
    with_class, with_colour = found.arrays[result.exhibits["features"]]["correlations"]
    assert with_class.max() < 0.1 < 0.9 < with_colour[:3].min()


@pytest.mark.parametrize(
    ("counts", "why"), [((60, 0, 60, 60), "no image"), ((60, 2, 2, 60), "from chance")]
)
def test_data_that_allows_no_count_gets_none(counts, why):
    found = audit(model(), images(counts), out="out").results["replication"]
    assert found.details["counts"] is None
    assert why in found.warnings[0]
    assert found.details["head_fix"] != "unneeded"


def test_an_allowed_attribute_needs_no_fix():
    said = headlines(audit(model(), images(), allow=["colour"]))[0]
    assert "which you allowed" in said.text
    assert "dfr" not in said.text + said.detail


def test_an_attribute_bound_to_the_class_is_left_out_or_refused():
    data = images(site=lambda label, _: f"site {label}")
    found = audit(model(), data).results["replication"]
    assert (found.details["attributes"], "'site'" in found.notes[0]) == (["colour"], True)
    with pytest.raises(cuecheck.InputError, match="No class has two values of 'site'"):
        scenes.result(model(), data, "replication", attributes="site")


@pytest.mark.parametrize(
    ("subject", "data", "message"),
    [
        (helpers.stripe_model, lambda: helpers.striped_images(3), "ends in an nn.Linear"),
        (model, lambda: images((9, 0, 9, 0)), "It needs attributes"),
        (model, lambda: images((9, 9, 2, 2)), "too few for 5 folds"),
        (model, lambda: images((9, 9, 0, 0)), "two classes"),
    ],
)
def test_unmet_needs_are_refused(subject, data, message):
    with pytest.raises(cuecheck.InputError, match=message):
        audit(subject(), data())


def test_a_trained_colour_model_is_told_from_a_shape_model():
    found = {}
    for kind, overlap in (("colour", 0), ("shape", 1)):
        recipe = Coloured(
            classes=("cross", "ring"), overlap=overlap, size=28, train=300, val=12, test=300
        )
        train, _, test = recipe.make().in_memory().splits.values()
        network = cuecheck.Classifier(SmallCnn(2, width=4), train.class_names, size=28)
        schedule = Schedule(steps=60, batch_size=32, learning_rate=0.02)
        trained = fit(network, Objective(), train, schedule, helpers.quiet_run()).model
        found[kind] = scenes.result(trained, test, "replication")
    assert [found[kind].details["leans_on"] for kind in found] == [["colour"], []]
    (colour, _, *_), (few, shape, *_) = map(counts_of, found.values())
    assert min(colour, shape) > few
