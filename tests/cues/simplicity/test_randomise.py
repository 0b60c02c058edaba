"""The `randomise` probe, on models that read known parts of an image."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

import cuecheck
from cuecheck.core.errors import InputError
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.cues.simplicity.randomise import Shuffles, TakeRegion, cycled
from cuecheck.data.imageset import TensorImages
from cuecheck.edits.swap import Donors
from cuecheck.stats.intervals import Estimate, dyadic_clustered

import helpers
import scenes


@pytest.fixture(scope="module")
def agreeing():
    """The object, the tag and the background all tell the class."""
    labels = torch.arange(200) % 2
    noise = torch.rand(200, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    masks = {name: torch.zeros(200, 1, 32, 32, dtype=torch.bool) for name in ("object", "tag")}
    masks["object"][(..., *scenes.OBJECT)] = masks["tag"][(..., *scenes.TAG)] = True
    images = 0.2 * noise + 0.2 + 0.4 * labels.view(-1, 1, 1, 1)
    return TensorImages(images, labels, scenes.CLASSES, masks=masks)


def result(part, data, region, **options):
    return scenes.result(scenes.reader(part), data, "randomise", region=region, **options)


def mixtures(labels, score, seed=0, rounds=5):
    """The finding for a model whose logits are `score(owner of the rest, owner of the region)`."""
    own = np.arange(len(labels))
    table = Table({"id": own, "label": labels, "unit": own})
    shuffles = Shuffles.drawn(table, "", rounds, helpers.quiet_run(seed=seed))
    found = {}
    for name, donors in {"clean": own, **shuffles.donors}.items():
        found |= shuffles.answers(name, torch.from_numpy(score(own, donors)))
    return shuffles.finding(found, "part", None, [str(label) for label in range(30)])


@pytest.mark.parametrize("region", ["mask_tag", "22,0,32,9"])
def test_a_reader_of_the_region_is_flagged_and_a_reader_of_the_object_is_not(agreeing, region):
    reader, twin = (result(part, agreeing, region) for part in ("tag", "object"))
    assert (reader.verdict, twin.verdict) == ("relies", "clear")
    for found, lost, kept in ((reader, "region", "rest"), (twin, "rest", "region")):
        values = scenes.values(found)
        for measure in ("accuracy", "auroc"):
            assert values[f"{lost}_{measure}"] == pytest.approx(0.5, abs=0.06)
            assert values[f"{kept}_{measure}"] == values[f"control_{measure}"] == 1
        for chart in found.details["logits"]:
            assert chart["shares"][kept] == chart["shares"]["clean"]
            assert sum(chart["shares"][lost][:15]) == pytest.approx(0.5, abs=0.07)


def test_data_that_is_balanced_over_the_region_cannot_clear_its_reader(scene_folder):
    found = result("tag", scene_folder / "test.csv", "tag", permutations=2)
    assert (found.verdict, found.cannot_clear) == ("inconclusive", True)


def test_a_model_that_weighs_both_halves_is_clear(agreeing):
    assert result("background", agreeing, "left").verdict == "clear"


@pytest.mark.parametrize("region", ["object", "8,8,24,24"])
def test_the_object_is_no_shortcut(agreeing, region):
    found = result("object", agreeing, region, permutations=1)
    assert (found.verdict, found.estimates["gap"].value > 0.4) == ("measured", True)


def test_the_report_and_a_comparison_show_it(agreeing):
    for part in ("tag", "object"):
        options = {"probes": ["randomise"], "settings": {"randomise.region": "tag"}}
        cuecheck.audit(scenes.reader(part), agreeing, out=part, quiet=True, **options)
    page = Path("tag/report.html").read_text("utf-8")
    assert "follow the region “tag” alone" in page
    assert page.count("log-odds of the true class") == 2
    comparison = cuecheck.compare("tag", "object")
    assert comparison.rows["object"].measures["randomise.gap"].verdict == "reduced"


def test_an_allowed_region_is_judged_neither_by_the_audit_nor_by_a_comparison(agreeing):
    settings = {"randomise.region": "tag", "randomise.permutations": 1}
    options = {"probes": ["randomise"], "settings": settings, "allow": ["tag"], "quiet": True}
    for part in ("tag", "object"):
        audit = cuecheck.audit(scenes.reader(part), agreeing, out=part, **options)
        assert audit.results["randomise"].verdict == "measured"
    comparison = cuecheck.compare("tag", "object")
    assert not comparison.columns["randomise.gap"].judged
    assert comparison.rows["object"].measures["randomise.gap"].verdict != "reduced"


@pytest.mark.parametrize(
    ("region", "message"),
    [
        ("", "It needs a region"),
        ("tog", "no region 'tog'"),
        ("0,0,40,8", "not a part of an image 32 wide"),
        ("0,0,32,32", "leave some of the image out"),
    ],
)
def test_a_bad_region_is_refused(agreeing, region, message):
    with pytest.raises(InputError, match=message):
        result("tag", agreeing, region)


def test_a_region_that_moves_leaves_nothing_of_the_old_one():
    masks = torch.zeros(2, 1, 32, 32, dtype=torch.bool)
    masks[0, :, 2:8, 2:8] = masks[1, :, 20:26, 20:26] = True
    images = (masks * torch.tensor([0.5, 1]).view(2, 1, 1, 1)).repeat(1, 3, 1, 1)
    data = TensorImages(images, torch.arange(2), "ab", masks={"tag": masks})
    data, spec = data.with_mask("tag", np.arange(2)), InputSpec((32, 32))
    edit = TakeRegion("tag", Donors(data, spec, np.arange(2), np.array([1, 0])))
    assert torch.equal(edit(data.load([0, 1], spec), None).images, images.flip(0))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(0, 99))
def test_a_shuffle_is_a_permutation_within_groups_that_moves_all_it_can(groups, seed):
    groups = np.array(groups)
    partners = cycled(groups, np.random.default_rng(seed).random(len(groups)))
    assert sorted(partners) == list(range(len(groups)))
    assert (groups[partners] == groups).all()
    assert ((partners == np.arange(len(groups))) == (np.bincount(groups)[groups] == 1)).all()


@pytest.mark.parametrize("classes", [2, 4])
def test_auroc_is_scikit_learns_one_against_rest(classes):
    random = np.random.default_rng(0)
    labels = random.integers(classes, size=200)
    logits = (np.eye(classes)[labels] + random.normal(size=(200, classes))).round(1)
    finding = mixtures(labels, lambda rest, region: logits[region])
    chances = torch.from_numpy(logits).softmax(1).numpy()
    scores = chances if classes > 2 else logits[:, 1] - logits[:, 0]
    expected = roc_auc_score(labels, scores, multi_class="ovr")
    found = finding.measures["rest_auroc"].estimate(finding.table)
    assert found.value == pytest.approx(expected, abs=1e-4)


def test_logits_are_kept_for_at_most_twenty_classes():
    labels = np.arange(90) % 30
    finding = mixtures(labels, lambda rest, region: np.eye(30)[labels[region]], rounds=1)
    assert finding.table["region_logits"].shape == (90, 20)
    assert "20 of 30 classes" in finding.notes[0]


def test_intervals_are_as_wide_as_samples_vary_though_each_row_lends_many_times():
    """Some rests overrule any region, and their own regions mislead wherever they are lent."""

    def finding(seed):
        random = np.random.default_rng(seed)
        sign, strong = 2 * (labels := np.arange(200) % 2) - 1, random.random(200) < 0.3
        region = sign * np.where(strong, -0.3, 1) + 0.7 * random.normal(size=200)
        rest = 5.0 * sign * strong
        return mixtures(labels, lambda a, b: np.stack([0 * rest, rest[a] + region[b]], 1), seed)

    samples = [finding(seed) for seed in range(100)]
    for name in ("excess", "kept", "rest_accuracy", "rest_auroc"):
        found = [one.measures[name].estimate(one.table) for one in samples]
        stated = np.mean([e.high - e.low for e in found]) / (2 * 1.96)
        assert stated == pytest.approx(np.std([e.value for e in found], ddof=1), rel=0.2), name


def test_the_variance_of_mixtures_counts_every_two_outcomes_that_share_a_unit():
    random = np.random.default_rng(0)
    units, partners = random.integers(12, size=(2, 80))
    effects = random.normal(size=12)
    errors = (effects[units] + effects[partners]) / 100
    pairs = [{a, b} for a, b in zip(units, partners, strict=True)]
    sharing = np.array([[bool(one & other) for other in pairs] for one in pairs])
    extra = errors @ (sharing & (units[:, None] != units)) @ errors
    found = dyadic_clustered(
        Estimate(value=0, low=0, high=0), errors, units, partners, 0.95, (-9, 9)
    )
    assert found.high == pytest.approx(stats.t.ppf(0.975, 10) * np.sqrt(extra * 12 / 10))
