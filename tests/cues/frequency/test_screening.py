"""Screening classes before the frequency search, which saves work on large images."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.cues.frequency import peaks
from cuecheck.data.imageset import TensorImages
from cuecheck.probing.probe import Cause, Equaliser

import photos
from helpers import (
    quick_audit,
    quiet_run,
    stripe_model,
    striped_images,
    verdicts,
)

LARGE = 68
QUICK = {"quiet": True, "device": "cpu"}


def test_screening_keeps_the_verdicts_for_less_work():
    data = striped_images(60)
    screened = quick_audit(data=data, settings={"steps": 24, "thorough": False}, out="out")
    thorough = quick_audit(data=data, settings={"steps": 24})
    assert verdicts(screened) == verdicts(thorough)
    assert verdicts(screened)["striped"] == "relies"
    few, every = screened.results["frequency"], thorough.results["frequency"]
    assert few.details["suspects"] == ["striped"]
    assert few.cost.backward_images < 0.7 * every.cost.backward_images
    # A suspect gets the very search and images that it would have had.
    assert few.classes["striped"].judged == every.classes["striped"].judged
    assert few.classes["plain"].estimates["wrong_label_j"].value is None
    assert few.classes["plain"].estimates["fpr"].value is not None
    assert np.load("out/frequency/masks.npz")["cores"].any((1, 2)).all()
    assert "raised a suspicion for 1 of the 3" in Path("out/report.html").read_text("utf-8")


def test_a_screen_that_finds_no_suspect_still_reports():
    data = striped_images(10, (LARGE, LARGE))
    data = data.select(data.table["label"] < 2)
    audit = cuecheck.audit(stripe_model(size=LARGE), data, probes="frequency", out="out", **QUICK)
    assert audit.results["frequency"].details["suspects"] == []
    assert "relies" not in verdicts(audit).values()
    assert "nan" not in Path("out/report.html").read_text("utf-8").split("Search curves")[1]


def offered(data, *known):
    spec = InputSpec((photos.SIDE, photos.SIDE))
    return peaks.offering(data, spec, [0, 1, 2], quiet_run(), known)


@dataclass(frozen=True)
class Ticks:
    """A strip of stripes, across or down the middle."""

    cue: ClassVar[str] = "ticks"
    across: bool = True

    def __call__(self, batch, seeds):
        images = batch.images.clone()
        (images if self.across else images.mT)[..., 28:44, ::4] = 0
        return batch.with_images(images)


def test_a_peak_is_spared_the_search_only_if_a_known_cue_explains_it():
    plain = photos.images()
    batch, own = plain.load(range(180), InputSpec((photos.SIDE,) * 2)), plain.table["label"] == 1
    pixels = batch.images.clone()
    pixels[own] = Ticks()(batch, None).images[own]
    data = TensorImages(pixels, batch.labels, photos.CLASSES)
    ruler, other = (
        Cause("relies", equaliser=Equaliser(Ticks(across), data.select(~own)))
        for across in (True, False)
    )
    assert 1 in offered(data) == offered(data, other)
    assert offered(data, ruler) == []


def faint_pattern(kind):
    """One for each image of a class, with a spread of 1% of the range."""
    draw, side = torch.Generator().manual_seed(0), photos.SIDE
    if kind == "band":
        cycles = torch.fft.fftfreq(side, 1 / side)
        ring = (cycles[:, None].hypot(cycles) - 22).abs() < 1.5
        waves = torch.fft.ifft2(torch.fft.fft2(torch.randn(60, side, side, generator=draw)) * ring)
        return 0.01 * waves.real / waves.real.std()
    down, across = (0, 18) if kind == "upright stripes" else (9.4, 16.7)
    places = torch.arange(side) / side
    turns = down * places[:, None] + across * places + torch.rand(60, 1, 1, generator=draw)
    return 0.014 * (2 * torch.pi * turns).cos()


@pytest.mark.parametrize("kind", ["stripes", "upright stripes", "band"])
def test_the_data_offers_a_faint_pattern_on_photographs(kind):
    plain = photos.images()
    images = plain._images.clone()
    images[60:120] += faint_pattern(kind)[:, None]
    assert offered(TensorImages(images, torch.tensor(plain.table["label"]), photos.CLASSES)) == [1]


@pytest.mark.parametrize("cue", [None, "blur", "noise", "frame"])
def test_a_broad_difference_is_no_narrow_cue(cue):
    assert offered(photos.images(cue)) == []


def spared(data, **options):
    settings = {"frequency.sparing": True}
    model = stripe_model(size=LARGE)
    return cuecheck.audit(model, data, probes="frequency", settings=settings, **options, **QUICK)


def test_only_the_classes_that_the_data_offers_are_searched():
    audit = spared(striped_images(40, (LARGE, LARGE)), out="out")
    assert verdicts(audit) == {"coarse": "clear", "plain": "clear", "striped": "relies"}
    assert audit.results["frequency"].details["unoffered"] == ["coarse", "plain"]
    assert "was not searched for 2 classes" in Path("out/report.html").read_text("utf-8")


def test_with_nothing_offered_the_model_is_spared_and_a_small_class_is_not_cleared():
    data = striped_images(40, (LARGE, LARGE)).select(np.arange(80))
    labels = np.repeat([0, 1, 2], [40, 30, 10])
    audit = spared(data.with_table(data.table.with_columns(label=labels)), out="out")
    result = audit.results["frequency"]
    assert (result.cost.forward_images, result.classes["striped"].images_needed) == (0, 10)
    assert result.details["unoffered"] == ["coarse", "plain"]
    assert "at least 10 more images" in Path("out/report.html").read_text("utf-8")
