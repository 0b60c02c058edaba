import csv
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

import cuecheck
from cuecheck.core.table import Table
from cuecheck.cues.groups import slice_search
from cuecheck.cues.groups.slice_search import boundaries, fit_mixture
from cuecheck.data.imageset import ATTRIBUTE, TensorImages
from cuecheck.report.answer import next_step
from cuecheck.stats.intervals import Estimate

import helpers
import scenes

SIDE = 28
MODEL = (f"{Path(__file__).resolve()}:Levels", "--size", SIDE)


class Levels(nn.Module):
    """Its features are the channels' levels: red tells the class, and green is a mark."""

    def __init__(self, red=1.0, green=1.5):
        super().__init__()
        self.head = nn.Linear(3, 1)
        self.head.weight.data = 20 * torch.tensor([[red, green, 0.0]])
        self.head.bias.data = -20 * torch.tensor([0.5 * red + 0.3 * green])

    def forward(self, images):
        return self.head(images.mean((2, 3)))


def model(**weights):
    return cuecheck.Classifier(Levels(**weights), ("a", "b"), size=SIDE)


def drawn(per_class, seed=0):
    """Half of class b has the mark."""
    labels = np.repeat([0, 1], per_class)
    marked = (labels == 1) & (np.arange(len(labels)) % 2 == 0)
    levels = np.stack([0.3 + 0.4 * labels, 0.3 + 0.4 * marked, np.full(len(labels), 0.5)], 1)
    return levels + np.random.default_rng(seed).normal(0, 0.02, levels.shape), labels, marked


def images(per_class=160):
    levels, labels, _ = drawn(per_class)
    pixels = torch.tensor(levels).float()[..., None, None].repeat(1, 1, SIDE, SIDE)
    return TensorImages(pixels, torch.tensor(labels), ("a", "b"))


def audit(subject, data, **options):
    return cuecheck.audit(subject, data, probes=["slices"], quiet=True, **options)


def rows_of(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """One file with both splits, its own headings, two photos a patient, and a column `slice`."""
    folder = tmp_path_factory.mktemp("slices")
    rows = [["file", "kind", "split", "patient", "mark", "slice", "note"]]
    for seed, (split, count) in enumerate((("train", 40), ("test", 160))):
        for row, (level, label, marked) in enumerate(zip(*drawn(count, seed), strict=True)):
            file = f"{split}{row}.png"
            Image.new("RGB", (SIDE, SIDE), tuple((255 * level).astype(int))).save(folder / file)
            rows.append([file, "ab"[label], split, f"{split}{row // 2}", marked, "axial", "=1+1"])
    scenes.save_rows(folder / "all.csv", rows)
    roles = ("path=file", "label=kind", "unit=patient")
    return folder / "all.csv", "--split", "test", *(w for r in roles for w in ("--column", r))


def test_a_shortcut_that_causes_no_errors_is_flagged_and_shown():
    made = audit(model(), images(), out="out")
    found = made.results["slices"]
    assert made.accuracy.value == 1
    assert {name: j.verdict for name, j in found.classes.items()} == {
        "a": "measured",
        "b": "relies",
    }
    (entry,) = found.details["slices"]
    assert [entry[key]["value"] for key in ("gap", "dip", "lack", "pull")] == [0, 1, 1, 1]
    assert (entry["weak"], entry["distinct"]) == (False, True)
    slices, marked = made.arrays[found.table]["slice"][160:], drawn(160)[2][160:]
    assert len(set(zip(slices, marked, strict=True))) == len(set(slices)) == 2
    shown = made.arrays[found.exhibits["examples"]]
    green = shown["images"][:, 0, 0, 1] > 128
    assert len(green) == 12
    assert len(set(zip(green, shown["inside"], strict=True))) == 2
    assert Path("out/report.html").read_text().count('alt="b, in slice') == 6


def test_a_twin_that_sees_the_mark_but_ignores_it_is_spared_but_not_cleared():
    found = audit(model(green=0.0), images()).results["slices"]
    (entry,) = found.details["slices"]
    assert (found.verdict, entry["distinct"], entry["pull"]["value"]) == ("measured", True, 0)


def test_a_slice_that_the_mark_harms_is_shown_and_exported_but_not_flagged(manifest):
    roles = {"path": "file", "label": "kind", "unit": "patient"}
    data = cuecheck.load_images(manifest[0], split="test", columns=roles)
    made = audit(model(green=-1.5), data, out="out")
    found = made.results["slices"]
    (entry,) = found.details["slices"]
    assert [entry[key]["value"] for key in ("gap", "dip", "lack", "pull")] == [1, 1, 0, 0]
    assert (found.verdict, entry["harmed"]) == ("inconclusive", True)
    page = Path("out/report.html").read_text()
    assert "makes the model fail on some images of “b”" in page
    assert page.count('alt="b, in slice') == 6
    assert len(rows_of("out/slices/audited.csv")) == 320
    assert "group-dro" in next_step(made).command


def test_other_classes_are_placed_by_the_mark_and_not_by_their_class():
    """The mark dims the class's own feature, so by plain distance all others would seem marked."""
    random, marked = np.random.default_rng(0), np.arange(200) % 2
    own = np.array([100, 25]) + marked[:, None] * [-40, 25] + random.normal(size=(200, 2))
    others = np.stack([random.uniform(0, 40, 200), random.normal(25, 1, 200)], 1)
    plane = boundaries(own, marked, others)[1]
    assert not plane.inside(others).any()
    assert plane.inside(others + np.array([0, 25])).all()


def test_the_stronger_side_is_the_one_that_wins_by_more():
    logits = np.array([[5.0, 6.0, -20.0], [2.0, 0.0, 0.0]])
    assert not slice_search.is_stronger_side(logits, 0, np.array([True, False]))


def test_saved_trials_use_held_out_images_and_can_be_judged_again():
    audit(model(red=0.0), images(), out="out")
    opened = cuecheck.load_audit("out")
    found = opened.results["slices"]
    table, saved = opened.arrays[found.table], Table(opened.arrays[found.exhibits["trials"]])
    assert set(saved["id"]) <= set(table["id"][table["held_out"]])
    (entry,), (rows,) = found.details["slices"], saved.split("trial").values()
    again = slice_search.measure_slice(rows, found.details["level"])
    assert again.verdict(0.3, 0.1) == entry["verdict"] == found.classes["b"].verdict == "relies"
    assert all(getattr(again, key) == Estimate(**entry[key]) for key in ("gap", "lack", "pull"))
    right = rows["clean"] == rows["label"]
    by_hand = right[rows["part"] == 0].mean() - right[rows["part"] == 1].mean()
    assert by_hand == pytest.approx(again.gap.value)
    assert again.weak


def test_a_small_class_is_inconclusive_until_it_has_the_images_asked_for():
    data = images()
    small, enough = (data.select(np.arange(160 - count, 320)) for count in (25, 60))
    ruled = audit(model(), small).results["slices"].classes
    assert (ruled["a"].verdict, ruled["a"].images_needed) == ("inconclusive", 35)
    assert ruled["b"].verdict == "inconclusive"  # too few others to show that they lack the mark
    ruled = audit(model(), enough).results["slices"].classes
    assert (ruled["a"].verdict, ruled["b"].verdict) == ("measured", "relies")


def test_it_is_left_out_by_default_and_needs_a_linear_head():
    assert not cuecheck.plugins.REGISTRY["slices"].build.quick
    with pytest.raises(cuecheck.InputError, match=r"ends in an nn\.Linear"):
        audit(helpers.stripe_model(), helpers.striped_images(4))


def test_the_manifests_serve_groups_and_group_dro(manifest):
    done = helpers.command("audit", *MODEL, *manifest, "--probe", "slices")
    assert done.exit_code == 0, done.output
    advised = next_step(cuecheck.load_audit("cuecheck-audit")).command
    first, second = (shlex.split(part)[1:] for part in advised.split(" && "))
    assert helpers.command(*first).exit_code == 0
    train, audited = (next(Path().glob(f"*-slices-*/slices/{n}.csv")) for n in ("train", "audited"))

    rows = rows_of(train) + rows_of(audited)
    assert len(rows) == 400
    assert len({(row["label"], row["mark"], row["slice"]) for row in rows}) == 3
    assert {(row["original_slice"], row["note"]) for row in rows} == {("axial", "\t=1+1")}
    reread = cuecheck.load_images(audited)
    assert len(set(reread.table["unit"])) == 160
    assert (reread.table[ATTRIBUTE + "slice"] >= 0).all()
    first_audit = cuecheck.load_audit("cuecheck-audit")
    table = first_audit.arrays[first_audit.results["slices"].table]
    assert not set(table["unit"][table["held_out"]]) & set(table["unit"][~table["held_out"]])

    groups = scenes.result(model(red=0.0), audited, "groups", attributes=["slice"], train=train)
    assert groups.classes["b"].verdict == "relies"
    quickly = ("--set", "train.steps=2", "--probe", "groups", "--out", "fixed")
    done = helpers.command(*second, *quickly)
    assert done.exit_code == 0, done.output
    assert cuecheck.load_model("fixed/models/group-dro").class_names == ("a", "b")


def test_no_images_leaves_out_the_pictures_and_the_manifests(manifest):
    helpers.command("audit", *MODEL, *manifest, "--probe", "slices", "--no-images", "--out", "out")
    assert [path.name for path in Path("out/slices").iterdir()] == ["trials.npz"]
    page = Path("out/report.html").read_text()
    assert "does not write them" in page
    assert "<img" not in page


@pytest.mark.parametrize(
    ("gap", "dip", "lack", "pull", "cost", "verdict"),
    [
        (0.6, 0.0, 0.95, 0.6, 0.6, "inconclusive"),  # a cut through one blob
        (0.6, 0.9, 0.95, 0.0, 0.0, "relies"),  # only the strong slice has it
        (0.6, 0.9, 0.5, 0.3, 0.6, "relies"),  # others have it, and are misled
        (0.6, 0.9, 0.5, 0.3, 0.0, "inconclusive"),  # others have it, and are none the worse
        (0.6, 0.9, 0.05, 0.0, 0.6, "inconclusive"),  # the weak slice is the unusual one
        (0.2, 0.9, 0.05, 0.0, 0.0, "clear"),
    ],
)
def test_a_gap_alone_never_flags(gap, dip, lack, pull, cost, verdict):
    values = (0.3, 0.9, gap, dip, lack, pull, cost)
    trial = slice_search.Trial(
        100, *(Estimate(value=v, low=v - 0.04, high=v + 0.04) for v in values)
    )
    assert (trial.weak, trial.harmed) == (True, lack < 0.25)
    assert trial.verdict(0.3, 0.1) == verdict


def test_the_dip_is_against_the_emptier_peak():
    window = np.repeat([-1, 0, 1, 2], [7, 40, 5, 20])
    assert slice_search.dip(window, np.arange(72), 0.95).value == pytest.approx(1 - 5 / 20)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from(["normal", "exponential", "lognormal"]))
def test_no_cut_through_one_blob_is_distinct(seed, shape):
    points = getattr(np.random.default_rng(seed), shape)(size=(400, 2))
    slices, fitted = (points[:, 0] > np.median(points[:, 0])).astype(int), np.arange(400) < 200
    window = slice_search.windows(points, slices, fitted, 0)[~fitted]
    found = slice_search.dip(window, np.arange(200), 0.999)
    assert found.low is None or found.low <= 0


@pytest.mark.parametrize("sizes", [(200,), (140, 60), (100, 60, 40)])
def test_bic_finds_the_number_of_blobs_and_numbers_them_by_size(sizes):
    random, truth = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    features = 50 + 10 * np.eye(8)[truth] + random.normal(size=(200, 8))
    mixture = fit_mixture(features, 50 + random.normal(size=(200, 8)), 4, 0)
    found = mixture.assign(mixture.reduce(features)) if mixture else np.zeros(200)
    assert (found == truth).all()


def test_constant_features_are_one_slice():
    assert fit_mixture(np.ones((50, 4)), np.ones((50, 4)), 4, 0) is None
