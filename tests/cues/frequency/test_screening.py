"""Screening classes before the frequency search, which saves work on large images."""

from pathlib import Path

import numpy as np

import cuecheck

from helpers import (
    quick_audit,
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
