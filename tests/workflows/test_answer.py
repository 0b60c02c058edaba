"""One answer: causes and their symptoms, the files that tell it, and the gate."""

import csv
import json
import re
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cuecheck
from cuecheck.data.imageset import ImageSet, TensorImages
from cuecheck.probing.probe import Cause
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.rules import Rule
from cuecheck.workflows import answering
from cuecheck.workflows.request import Request

import helpers
import photos
import places
import scenes
from helpers import command

FIXTURES = helpers.TESTS / "fixtures"


def status(folder, gate):
    done = command("report", folder, "--fail-on", gate)
    return done.exit_code, done.stderr


@pytest.fixture(scope="module")
def inked(tmp_path_factory):
    out = tmp_path_factory.mktemp("inked")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUECHECK_CACHE", str(tmp_path_factory.mktemp("cache")))
        return photos.audit("ink", photos.images("ink"), "artefacts", out=out), out


def test_a_mark_that_varies_is_found_and_its_twin_is_spared(inked):
    found, _ = inked
    assert photos.causes(found) == [("artefacts", "mark", "melanoma", "relies")]
    assert found.results["artefacts"].details["varying"][0]["shares"] == pytest.approx(
        [1, 0], abs=0.1
    )
    assert found.shortcuts[0].accuracy_without.value == pytest.approx(1 / 3, abs=0.08)
    twin = photos.audit(None, photos.images("ink"), "artefacts")
    assert (twin.results["artefacts"].verdict, twin.verdict != "relies") == ("clear", True)
    assert twin.results["artefacts"].details["varying"][0]["class"] == "melanoma"


def test_the_record_has_the_fields_of_the_interface(inked):
    found, out = inked
    saved = json.loads((out / "audit.json").read_text())
    names = {
        "probe",
        "kind",
        "class",
        "verdict",
        "sentence",
        "pull",
        "accuracy_without",
        "symptoms",
    }
    assert saved["verdict"] == "relies"
    assert names <= saved["shortcuts"][0].keys()
    assert cuecheck.load_audit(out) == found


def test_each_image_says_whether_it_has_the_shortcut_and_turns_on_it(inked):
    found, out = inked
    frame, key = found.to_pandas(), "artefacts.mark.melanoma"
    assert list(frame) == ["path", "label", "prediction", f"has:{key}", f"turns_on:{key}"]
    shares = frame.groupby("label")[[f"has:{key}", f"turns_on:{key}"]].mean().to_numpy(float)
    # The melanomas are known by their blobs too, so only the others' answers turn on the ink.
    assert shares.flatten().tolist() == pytest.approx([0, 1, 1, 0, 0, 1], abs=0.15)
    pd.testing.assert_frame_equal(pd.read_csv(out / "images.csv"), frame, check_dtype=False)


def test_metrics_are_flat_numbers_with_names_that_loggers_take(inked):
    found, _ = inked
    metrics = found.metrics()
    assert all(type(value) is float for value in metrics.values())
    assert all(re.fullmatch(r"[\w./-]+", name) for name in metrics)
    assert (metrics["verdict/relies"], metrics["images"]) == (1, 180)
    left = metrics["shortcut/artefacts.mark.melanoma/accuracy_without"]
    assert left == found.shortcuts[0].accuracy_without.value


def test_the_first_screen_has_the_answer_the_pictures_and_the_next_command(inked):
    found, out = inked
    page, summary = ((out / name).read_text("utf-8") for name in ("report.html", "summary.md"))
    first = page.partition("<main>")[2].partition("</section>")[0]
    changed = f"{found.shortcuts[0].changed} of {found.shortcuts[0].edited} answers change"
    for text in (first, summary):
        assert all(words in text for words in ("takes a shortcut", "at most", changed, "mitigate("))
    assert (first.count(">Before<"), first.count(">After<")) == (4, 4)
    assert len(summary.splitlines()) < 15


def test_one_cause_is_named_once_with_its_symptoms():
    found = photos.audit("frame", photos.images("vignette"), "border", "capture")
    assert found.probes_with(["relies"]) == ["border", "capture"]
    assert photos.causes(found) == [("capture", "vignette", "melanoma", "relies")]
    assert found.shortcuts[0].symptoms == ["border"]


@pytest.mark.parametrize(
    ("cue", "data", "options"),
    [
        ("sky", {"also": ("frame", 2)}, {"probes": ["border"]}),
        ("sky", {"share": 0.8}, {"probes": ["border"]}),
        ("blur", {"also": ("vignette", 1)}, {"probes": ["capture"]}),
        ("ink", {}, {"probes": ["artefacts"], "allow": ["watermark"]}),
    ],
)
def test_no_other_cue_and_no_gap_hides_the_one_that_the_model_uses(cue, data, options):
    found = cuecheck.audit(photos.model(cue), photos.images(cue, **data), quiet=True, **options)
    assert (found.verdict, found.shortcuts[0].class_name) == ("relies", "melanoma")


def test_an_ignored_cue_explains_only_a_slight_pull_of_its_own_classs_border():
    def candidate(probe, verdict, label, pull, **more):
        pull = Estimate(value=pull, low=pull - 0.1, high=pull + 0.1)
        return answering._Candidate(probe, Cause(verdict, labels=[label], pull=pull, **more))

    ignored = candidate("artefacts", "offered", 1, 0)
    others = [
        candidate("border", "relies", 1, 0.25, mixed=True),
        candidate("border", "relies", 1, 0.6, mixed=True),
        candidate("border", "relies", 2, 0.25, mixed=True),
        candidate("capture", "relies", 1, 0.25),
    ]
    assert [answering._may_explain(ignored, one) for one in others] == [True, False, False, False]


@pytest.mark.parametrize("cue", ["vignette", "frame"])
def test_a_border_that_is_explained_is_not_followed_up(cue, monkeypatch):
    monkeypatch.setattr(Request, "names", lambda self, name: False)  # as in the default audit
    found = photos.audit("frame", photos.images(cue, per_class=45), "border", "capture", "concepts")
    assert found.results["border"].verdict == "relies"
    assert "is known without it" in found.results["concepts"].reason


def test_a_crash_in_the_follow_up_loses_no_finding(monkeypatch):
    monkeypatch.setattr(ImageSet, "edited", lambda self, *_: None)
    found = photos.audit("frame", photos.images("vignette"), "border", "capture")
    assert {shortcut.probe for shortcut in found.shortcuts} == {"border", "capture"}


def test_a_sensitivity_keeps_its_verdict_and_leaves_the_answer_alone(scene_folder):
    stamp = {"image": scene_folder / "stamp.png", "place": "centre", "scale": 0.4}
    found = cuecheck.audit(
        scenes.reader("object"),
        scene_folder / "test.csv",
        probes=["overlay"],
        settings={"overlay": stamp},
        out="out",
        quiet=True,
    )
    assert (found.results["overlay"].verdict, found.verdict) == ("relies", "clear")
    assert [status("out", gate)[0] for gate in ("shortcut", "relies")] == [0, 1]


def test_the_gate_stops_a_shortcut_and_only_doubt_stops_an_offer(inked):
    assert status(inked[1], "shortcut") == (1, "The gate is tripped by: artefacts.\n")
    photos.audit(None, photos.images("blur"), "capture", out="out")
    assert [status("out", gate)[0] for gate in ("shortcut", "relies", "inconclusive")] == [0, 0, 1]


@pytest.mark.parametrize("outputs", [3, 1000])
def test_a_model_that_guesses_is_never_clear_and_never_passes(outputs):
    names = [*photos.CLASSES, *(f"more {n}" for n in range(outputs - 3))]
    same = cuecheck.Classifier(lambda x: -torch.arange(outputs).repeat(len(x), 1) * 1.0, names)
    found = cuecheck.audit(same, photos.images(), probes=["capture"], out="out", quiet=True)
    classes = found.results["capture"].classes.values()
    assert {found.verdict, *(j.verdict for j in classes)} == {"inconclusive"}
    for gate in ("shortcut", "relies", "inconclusive"):
        code, message = status("out", gate)
        assert (code, "guessing" in message, "--classes" in message) == (2, True, True)


@pytest.mark.parametrize("options", [{"probes": ["texture"]}, {"allow": ["capture"]}])
def test_a_gate_does_not_pass_when_nothing_was_judged(options):
    options = {"probes": ["capture"], "out": "out", "quiet": True, **options}
    assert cuecheck.audit(photos.model(), photos.images(), **options).verdict == "inconclusive"
    assert status("out", "shortcut")[0] == status("out", "relies")[0] == 2


def test_a_gate_does_not_pass_when_most_images_were_skipped():
    folder = helpers.write_images(Path("images"), photos.images(per_class=25))
    for number in range(80):
        (folder / "other" / f"broken-{number}.png").write_bytes(b"no image")
    options = {"probes": ["capture"], "skip_unreadable": True, "out": "out", "quiet": True}
    assert cuecheck.audit(photos.model(), folder, **options).verdict == "inconclusive"
    code, message = status("out", "shortcut")
    assert (code, "80 of the 155 images" in message) == (2, True)


def test_an_audit_of_the_first_release_has_no_verdict_to_gate_on():
    shutil.copytree(FIXTURES / "audit-v1", "old")
    old = cuecheck.load_audit("old")
    assert (old.verdict, old.shortcuts, len(old.to_pandas())) == (None, [], old.images.used)
    assert [status("old", gate)[0] for gate in ("shortcut", "relies")] == [2, 1]


def test_a_saved_answer_opens_whole():
    shutil.copytree(FIXTURES / "audit-v1-answer", "old")
    old = cuecheck.load_audit("old")
    assert (old.verdict, old.shortcuts[0].kind) == ("relies", "blur")
    assert status("old", "shortcut")[0] == 1
    assert len(list(csv.reader(Path("old/images.csv").read_text().splitlines()))) == 1 + 120


def test_users_names_are_neither_markup_nor_formulas():
    data = photos.images("blur")
    names = ("=cmd()", "[<b>@all](x)", "other")
    named = TensorImages(data._images, torch.from_numpy(data.table["label"]), names)
    model = cuecheck.Classifier(photos.Reader("blur"), names, size=photos.SIDE)
    cuecheck.audit(model, named, probes=["capture"], out="out", quiet=True)
    summary = Path("out/summary.md").read_text("utf-8")
    assert r"\[\<b\>@" in summary
    assert "@all" not in summary
    assert "<b>@" not in Path("out/report.html").read_text("utf-8")
    assert ",=cmd" not in Path("out/images.csv").read_text("utf-8")


@given(st.floats(-0.2, 0.6), st.floats(0.01, 0.3))
def test_a_margin_settles_more_but_flags_the_same(value, half):
    found = {"gap": Estimate(value=value, low=value - half, high=value + half)}
    plain, wide = (Rule(above={"gap": 0.05}, clear_below=bar) for bar in (None, 0.15))
    assert (plain.verdict(found) == "relies") == (wide.verdict(found) == "relies")
    assert plain.verdict(found) != "clear" or wide.verdict(found) == "clear"
    assert half >= 0.05 or wide.verdict(found) != "inconclusive"


@pytest.mark.usefixtures("colour_helper")
def test_an_allowed_concept_clears_nothing_that_stays_unsettled_without_it(
    places_file, monkeypatch
):
    audited = partial(cuecheck.audit, places.reader(water=1), places_file, quiet=True)
    allow = [f"concepts:{one.kind}" for one in audited(probes="concepts").shortcuts]
    # Neither probe can now clear what is left.
    monkeypatch.setattr("cuecheck.probing.offers.images_to_settle", lambda *_: 10)
    settings = {"background": {"masks": "automatic", "margin": 0}}
    found = audited(probes=["border", "background", "concepts"], allow=allow, settings=settings)
    assert found.verdict == "inconclusive"
    for result in (found.results["border"], found.results["background"]):
        assert (result.verdict, "not settled" in result.warnings[0]) == ("inconclusive", True)
