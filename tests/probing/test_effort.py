"""Stopping early on large images, and fitting an audit into a budget."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import cuecheck
from cuecheck.core.errors import InputError
from cuecheck.workflows import budget
from cuecheck.workflows.request import Request

import photos
from helpers import (
    CLASSES,
    MODEL,
    StripeReader,
    command,
    stripe_model,
    striped_images,
)

LARGE = 68
QUICK = {"quiet": True, "device": "cpu"}


def test_texture_and_background_describe_on_a_sample():
    settings = {"texture.thorough": False, "background.thorough": False}
    audit = cuecheck.audit(
        stripe_model(),
        striped_images(40),
        probes=["texture", "background"],
        settings=settings,
        **QUICK,
    )
    assert len(audit.arrays["tables/texture.npz"]["id"]) == 100
    table = audit.arrays["tables/background.npz"]
    assert (table["random"] >= 0).all()
    assert ((table["object_only"] >= 0) == table["described"]).all()
    assert table["described"].sum() == 100


@pytest.mark.parametrize(
    ("options", "full"),
    [
        ({}, set()),
        ({"probes": ["default", "frequency"]}, {"frequency"}),
        ({"settings": {"watermark.tolerance": 0.1}}, {"watermark"}),
        ({"probes": ["default", "frequency"], "sparing": True}, set()),
        ({"thorough": True}, {"artefacts", "colour", "frequency", "texture", "watermark"}),
    ],
)
def test_only_a_probe_that_was_not_asked_for_is_sparing(options, full):
    built = Request(**options).built
    assert {name for name in built if getattr(built[name], "sparing", None) is False} == full


def test_a_sparing_watermark_stops_once_settled_unless_the_images_are_small():
    def tested(side):
        model, data = stripe_model(size=side), striped_images(70, (side, side))
        options = {"probes": "watermark", "settings": {"watermark.sparing": True}, **QUICK}
        audit = cuecheck.audit(model, data, **options)
        assert audit.results["watermark"].verdict != "inconclusive"
        return len(set(audit.arrays["tables/watermark.npz"]["id"]))

    assert tested(LARGE) < tested(32) == 210


@pytest.mark.parametrize(("sparing", "red", "tested"), [(True, 0, 1), (True, 1, 3), (False, 0, 3)])
def test_a_sparing_colour_probe_tests_the_strongest_cast_and_those_that_tell(sparing, red, tested):
    data = striped_images(40, (LARGE, LARGE))
    data._images += 0.03 * torch.randn(120, 3, 1, 1)
    data._images += 0.1 * red * torch.eye(3)[data.table["label"], :, None, None]
    options = {"probes": "colour", "settings": {"colour.sparing": sparing}, **QUICK}
    audit = cuecheck.audit(stripe_model(size=LARGE), data, out="audit", **options)
    classes, page = audit.results["colour"].classes, Path("audit/report.html").read_text("utf-8")
    assert ("was not tested on the model" in page) == (tested < 3)
    assert [one.verdict for one in classes.values()] == ["clear"] * 3
    assert sum(one.estimates["excess"].value is not None for one in classes.values()) == tested


def test_each_finding_is_printed_before_the_next_probe_starts(capsys):
    data = photos.images("frame")
    cuecheck.audit(photos.model("frame"), data, probes=["border", "watermark"], device="cpu")
    first, later = capsys.readouterr().err.split("Watermark...", 1)
    assert re.search(r"Found +border: relies\. .*frame.* “\w+”", first)
    assert "Found      watermark: clear." in later


@pytest.fixture
def slow_model(monkeypatch):
    """A minute's budget buys 1,020 images."""
    monkeypatch.setattr(budget, "pace_of", lambda *_: 0.05)


def test_a_budget_takes_the_same_share_of_each_class(slow_model):
    data = striped_images(400)
    data = data.select((data.table["label"] > 0) | (np.arange(1200) < 100))
    audit = cuecheck.audit(stripe_model(), data, probes="watermark", budget=1, **QUICK)
    used = audit.images.used
    assert 0.75 * 1020 < 3 * used <= 1020
    counts = np.bincount(audit.arrays[audit.table]["label"])
    assert counts == pytest.approx(used * np.array([1, 4, 4]) / 9, abs=1)
    assert f"took a random {used} of the 900 images" in audit.warnings[-1]


@pytest.mark.parametrize("rare", [1, 24])
def test_a_budget_keeps_a_rare_class_and_needs_no_size(slow_model, rare):
    data = striped_images(400)
    data = data.select(np.arange(800 + rare))
    model = cuecheck.Classifier(StripeReader(), CLASSES)
    audit = cuecheck.audit(model, data, probes="watermark", budget=1, **QUICK)
    assert audit.subject.classes[2].images == rare
    assert ("go by balanced accuracy" in audit.warnings[-1]) == (rare > 1)


def test_a_short_budget_takes_fewer_images_and_every_probe(slow_model):
    options = {"settings": {"frequency.steps": 2}, **QUICK}
    audit = cuecheck.audit(stripe_model(), striped_images(200), budget=6, **options)
    assert audit.images.used < 600
    assert list(audit.plan.probes) == [
        *("artefacts", "border", "capture", "colour", "frequency", "texture", "watermark")
    ]
    with pytest.raises(InputError, match=r"too short: 'artefacts', .* 'watermark' on \d+ images"):
        cuecheck.audit(stripe_model(), striped_images(30), budget=1, **QUICK)


def test_a_budget_never_drops_a_probe_that_was_asked_for(slow_model):
    with pytest.raises(InputError, match=r"budget=1 is too short: 'frequency' .* about \d+ min"):
        cuecheck.audit(stripe_model(), striped_images(30), probes="frequency", budget=1, **QUICK)


def test_an_ample_budget_changes_nothing_and_repeats(striped_folder):
    words = "audit", MODEL, striped_folder, "--size", 32, "--probe", "watermark", "--json"
    plain, *planned = (
        json.loads(command(*words, *more).stdout) for more in ([], ["--budget", 9], ["--budget", 9])
    )
    for record in planned:
        assert record["results"]["watermark"]["judged"] == plain["results"]["watermark"]["judged"]
    assert command(*words, "--budget", 0).exit_code == 2
