import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from cuecheck.core.table import Table
from cuecheck.cues.border.probe import PARTS, border
from cuecheck.probing import offers

import photos


@pytest.mark.parametrize(("cue", "gradients"), [("frame", True), ("sky", False)])
def test_a_model_that_reads_the_border_is_flagged_and_its_twin_is_not(cue, gradients):
    found = photos.audit(cue, photos.images(cue), "border", gradients=gradients)
    assert photos.causes(found) == [("border", None, "melanoma", "relies")]
    assert found.shortcuts[0].accuracy_without.value < found.balanced_accuracy.value - 0.1
    assert found.results["border"].details["framed"] == (cue == "frame")
    twin = photos.audit(None, photos.images(cue), "border")
    assert twin.results["border"].details["offered"] == ["melanoma"]
    assert (twin.results["border"].verdict, twin.verdict != "relies") == ("clear", True)


def test_it_says_where():
    (shortcut,) = photos.audit("sky", photos.images("sky"), "border").shortcuts
    assert shortcut.evidence.endswith("Most of the effect comes from the top edge.")


def test_a_border_that_gives_nothing_away_costs_one_pass():
    found = photos.audit("sky", photos.images(), "border")
    assert (found.verdict, found.results["border"].cost.forward_images) == ("clear", 180)


def test_grey_images_get_the_same_answer():
    found = photos.audit("frame", photos.images("frame", grey=True), "border")
    assert photos.causes(found) == [("border", None, "melanoma", "relies")]


def test_a_subject_that_fills_the_frame_is_skipped_with_the_reason():
    result = photos.audit(None, photos.images(textures=True), "border").results["border"]
    assert (result.status, "fills the frame" in result.reason) == ("skipped", True)


def test_a_balanced_test_set_borrows_the_training_images_borders():
    data = photos.images().with_table(photos.images().table)
    data.trained_on = photos.images("sky")
    found = photos.audit("sky", data, "border")
    assert (found.verdict, found.results["border"].details["from_training"]) == ("relies", True)


@pytest.mark.parametrize("count", [21, 25, 32])
def test_a_plain_cue_is_never_cleared_for_want_of_images(count):
    assert photos.audit("sky", photos.images("sky", per_class=count), "border").verdict != "clear"


def test_too_few_images_are_inconclusive_with_the_number_needed():
    found = photos.audit("sky", photos.images("sky", per_class=15), "border")
    assert [j.images_needed for j in found.results["border"].classes.values()] == [5, 5, 5]
    assert found.verdict == "inconclusive"


def test_allowing_backgrounds_covers_the_border():
    found = photos.audit("sky", photos.images("sky"), "border", "capture", allow=["background"])
    assert found.results["border"].verdict == "measured"
    assert "border" not in [shortcut.probe for shortcut in found.shortcuts]


@given(st.integers(6, 50), st.integers(6, 50), st.sampled_from([1 / 16, 1 / 8]))
def test_the_parts_tile_the_border(height, width, share):
    whole = border((height, width), share)
    parts = torch.stack([border((height, width), share, part) for part in PARTS])
    assert torch.equal(parts.sum(0), whole.long())
    inner = [side - 2 * max(round(share * side), 1) for side in (height, width)]
    assert (~whole).sum() == inner[0] * inner[1]


@pytest.mark.parametrize("width", [5, 200])
def test_the_learner_is_ridge_regression_and_never_sees_its_own_unit(width):
    draw = np.random.default_rng(0)
    units = np.repeat(np.arange(40), 2)
    table = Table({"id": np.arange(80), "label": units % 2, "unit": units})
    # A unit's two images are the same, so a learner that saw one would know the other.
    features = draw.normal(size=(40, width))[units]
    assert roc_auc_score(units % 2, offers.held_out_scores(features, table, 0)[:, 1]) < 0.7

    features[:, 0] += 5 * (units % 2)
    found = offers.held_out_scores(features, table, 0)[:, 1]
    alpha = np.square(features - features.mean(0)).sum(1).mean()
    expected = [
        Ridge(alpha).fit(features[units != u], units[units != u] % 2).predict(features[[2 * u]])[0]
        for u in range(40)
    ]
    assert np.corrcoef(found[::2], expected)[0, 1] > 0.95
    assert offers.class_auroc(table, found, 1).value == pytest.approx(
        roc_auc_score(units % 2, found)
    )
