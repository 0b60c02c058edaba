import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from cuecheck.cues.capture.fitting import DISTORTIONS, Recapture, describe
from cuecheck.cues.capture.view import WORDS
from cuecheck.data.batch import Batch

import photos


def edited(images, *edit):
    ids = torch.arange(len(images))
    return Recapture(*edit)(Batch(ids, images, ids), ids).images


@pytest.mark.parametrize("gradients", [True, False])
def test_a_model_that_reads_blur_is_flagged(gradients):
    found = photos.audit("blur", photos.images("blur"), "capture", gradients=gradients)
    assert photos.causes(found) == [("capture", "blur", "melanoma", "relies")]
    (shortcut,) = found.shortcuts
    assert shortcut.sentence == "Blurred images are taken for “melanoma”."
    assert shortcut.pull.low > 0.5
    assert shortcut.accuracy_without.high < 0.6 < 0.9 < found.balanced_accuracy.value
    assert found.results["capture"].details["traces"][0]["level"] == pytest.approx(1.1, abs=0.25)


@pytest.mark.parametrize(
    "kind", ["blur", "sharpness", "noise", "compression", "contrast", "vignette"]
)
def test_each_kind_is_named_and_a_twin_is_spared(kind):
    found = photos.audit(None, photos.images(kind), "capture")
    assert photos.causes(found) == [("capture", kind, "melanoma", "offered")]
    assert (found.verdict, found.results["capture"].verdict) == ("inconclusive", "clear")


def test_a_model_that_would_read_blur_is_clear_on_images_without_it():
    found = photos.audit("blur", photos.images(), "capture")
    assert (found.verdict, found.results["capture"].cost.forward_images) == ("clear", 0)
    assert "blur, sharpening" in found._repr_html_()


def test_the_class_may_be_the_one_without_the_trace():
    (shortcut,) = photos.audit(None, photos.images("blur", on=(0, 2)), "capture").shortcuts
    assert (shortcut.kind, shortcut.class_name) == ("blur", "melanoma")
    assert "sharp images" in shortcut.sentence


def test_grey_images_get_the_same_answer_and_stay_grey():
    data = photos.images("noise", grey=True)
    found = photos.audit(None, data, "capture")
    assert photos.causes(found) == [("capture", "noise", "melanoma", "offered")]
    grey = data.load([0], photos.model().spec).images
    for name, dial in DISTORTIONS.items():
        assert edited(grey, name, dial.levels[2]).std(1).max() < 0.01, name


@pytest.mark.parametrize("count", [21, 25, 32])
def test_a_plain_cue_is_never_cleared_for_want_of_images(count):
    assert (
        photos.audit("blur", photos.images("blur", per_class=count), "capture").verdict != "clear"
    )


def test_too_few_images_are_inconclusive_with_the_number_needed():
    found = photos.audit("blur", photos.images("blur", per_class=12), "capture")
    assert [j.images_needed for j in found.results["capture"].classes.values()] == [8, 8, 8]
    assert found.verdict == "inconclusive"
    assert "About 8 more images a class" in repr(found)


def test_blur_agrees_with_scipy():
    images = torch.rand(2, 3, 20, 24)
    expected = ndimage.gaussian_filter(images.numpy(), (0, 0, 1, 1), mode="nearest", radius=3)
    np.testing.assert_allclose(edited(images, "blurred", 1.0), expected, atol=1e-5)


@given(st.sampled_from(list(DISTORTIONS)), st.sampled_from([1, 0.7, 2.3]), st.integers(16, 40))
def test_any_edit_keeps_the_shape_and_range_and_can_be_described(dial, scale, width):
    images = torch.rand(2, 3, 16, width) * torch.tensor([1, 0])[:, None, None, None]
    found = edited(images, dial, DISTORTIONS[dial].levels[-1], scale)
    assert found.shape == images.shape
    assert 0 <= found.min() <= found.max() <= 1
    assert np.isfinite(describe(found, scale)).all()
    assert WORDS[dial].kind != WORDS[DISTORTIONS[dial].control].kind
