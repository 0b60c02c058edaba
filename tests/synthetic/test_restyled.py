"""`make textured-shapes`, `cue-conflict` and `stylized`, and the settings of stylised training."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cuecheck
from cuecheck.data.imageset import TensorImages
from cuecheck.synthetic import restyled
from cuecheck.synthetic.restyled import paired, swatches
from cuecheck.workflows.make import run_make

import helpers


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("textured")
    sizes = {"train": 96, "val": 24, "test": 48}
    run_make("textured-shapes", folder, {"textured-shapes": sizes}, quiet=True)
    return folder


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def pairs(manifest):
    return Counter((row["label"], row["texture_label"]) for row in read_rows(manifest))


def test_textures_agree_in_training_and_conflict_evenly_in_half_the_test(shapes):
    assert {shape == grain for shape, grain in pairs(shapes / "train.csv")} == {True}
    found = pairs(shapes / "test.csv")
    assert len(found) == 16
    assert all(count == (6 if shape == grain else 2) for (shape, grain), count in found.items())


@given(st.integers(2, 12), st.integers(4, 300), st.integers(0, 99))
def test_every_class_gives_and_takes_equally_often(classes, count, seed):
    labels = np.repeat(np.arange(classes), np.arange(classes) + 1)
    rows = np.arange(len(labels))
    content, lender = paired(labels, restyled.Usable(rows, rows, {}, []), count, seed)
    assert len({*np.bincount(labels[content]), *np.bincount(labels[lender])}) == 1
    uses = Counter(zip(labels[content], labels[lender], strict=True))
    assert len(set(uses.values())) == 1
    assert len(uses) == classes**2 or count < classes**2
    assert (labels[content] != labels[lender]).any()


def test_a_swatch_is_cut_from_inside_the_object():
    masks = torch.zeros(3, 1, 40, 40, dtype=torch.bool)
    masks[0, :, 25:, :12], masks[1, :, 5, :] = True, True
    data = TensorImages(
        masks.float().expand(-1, 3, -1, -1), torch.arange(3), "abc", "", {"object": masks}
    )
    tiled, inside = swatches(data, np.arange(3), (40, 40))
    assert tiled[0].min() == 1
    assert inside.tolist() == [True, False, False]


def test_the_checks_drop_what_the_model_misses_and_say_when_they_cannot(striped_folder):
    data = helpers.striped_images(8)
    labels = data.table["label"].copy()
    labels[np.flatnonzero(labels == 0)[0]] = 2  # the model will not agree
    data = data.with_table(data.table.with_columns(label=labels))
    judge = restyled.Judge(helpers.stripe_model(), [])
    kept = restyled.usable(data, judge, (32, 32), helpers.quiet_run())
    right = helpers.stripe_model()(data.load(range(24), judge.model.spec).images).argmax(1)
    assert kept.shapes.tolist() == np.flatnonzero(right.numpy() == labels).tolist()
    assert kept.counts["recognised"] == len(kept.shapes) < 24
    assert set(labels[kept.textures]) == {0, 1, 2}
    assert "trust those less" in kept.notes[-1]


def test_conflict_images_are_made_from_held_out_ones_and_the_probe_reads_them(shapes, monkeypatch):
    monkeypatch.setattr(restyled, "_JUDGE_STEPS", 3)
    settings = {"cue-conflict": {"data": shapes, "images": 32}}
    record = run_make("cue-conflict", "made", settings, quiet=True)
    assert set(record.splits) == {"val", "test"}
    assert set(pairs(Path("made/test.csv")).values()) == {2}
    assert record.planted[0].details["checks"]["test"]["images"] == 24  # those without a conflict
    for row in read_rows(Path("made/sources.csv")):
        split = Path(row["path"]).parent.name
        assert {Path(row[key]).parent.name for key in ("image", "texture")} == {split}
    assert run_make("cue-conflict", "made", settings, quiet=True) == record
    audit = cuecheck.audit(
        cuecheck.load_model("builtin:small-cnn", arguments={"num_classes": 4}),
        shapes / "test.csv",
        probes=["cue-conflict"],
        settings={"cue-conflict.images": "made/test.csv"},
        quiet=True,
    )
    assert audit.results["cue-conflict"].details["conflicts"] == 24


def test_stylized_splits_share_no_style(shapes):
    Path("styles").mkdir()
    for name in ("red", "lime", "blue"):
        Image.new("RGB", (50, 20), name).save(f"styles/{name}.png")
    settings = {"data": shapes, "styles": "styles", "copies": 2}
    record = run_make("stylized", "made", {"stylized": settings}, quiet=True)
    assert [split.images for split in record.splits.values()] == [192, 24, 48]
    hues = [
        {np.asarray(Image.open(f)).mean((0, 1)).argmax() for f in folder.iterdir()}
        for folder in Path("made/images").iterdir()
    ]
    assert sorted(map(sorted, hues)) == [[0], [1], [2]]
    assert "texture_label" not in read_rows(Path("made/test.csv"))[0]
    Path("styles/red.png").unlink()
    with pytest.raises(cuecheck.InputError, match="fewer styles than the 3 splits"):
        run_make("stylized", "other", {"stylized": settings}, quiet=True)


@pytest.mark.parametrize("name", ["stylized", "cue-conflict"])
def test_make_asks_for_the_data(name):
    with pytest.raises(cuecheck.InputError, match=f"--set {name}.data=DATA"):
        run_make(name, "made", quiet=True)


def mitigated(shapes, remedies, settings=(), **options):
    settings = {"train.steps": 2, "train.copies": 1, **dict(settings)}
    options = {"probes": ["cue-conflict"], "quiet": True, "test": shapes / "test.csv", **options}
    return cuecheck.mitigate(
        "builtin:small-cnn", shapes / "train.csv", remedies=remedies, settings=settings, **options
    )


def test_lle_borrows_the_settings_of_stylize(shapes):
    settings = {"lle.shifts": "texture,watermark", "stylize.method": "fourier"}
    training = mitigated(shapes, ["lle"], settings, out="fixes").rows["lle"].training
    assert (training.edits, training.style_method) == (["texture", "watermark"], "fourier")
    with pytest.raises(cuecheck.InputError, match="other stylize settings"):
        mitigated(shapes, ["lle"], settings | {"stylize.method": "drape"}, out="fixes")


def test_style_settings_that_nothing_would_use_are_refused(shapes):
    for settings in (
        {"stylize.method": "fourier"},
        {"lle.shifts": "texture", "stylize.restraint": 1},
    ):
        with pytest.raises(cuecheck.InputError, match="settings for stylize, which is not run"):
            mitigated(shapes, ["lle"], settings)


def test_a_test_by_the_training_generator_is_called_flattering(shapes):
    run_make(
        "cue-conflict",
        "made",
        {"cue-conflict": {"data": shapes, "images": 16, "checks": False}},
        quiet=True,
    )
    settings = {"cue-conflict.images": "made/test.csv", "auto.also": "texture", "auto.rounds": 1}
    training = (
        mitigated(shapes, ["auto"], settings | {"auto.lle": False}, out="fixes")
        .rows["auto"]
        .training
    )
    assert "texture" in training.edits
    for name in ("erm", "auto"):
        warnings = cuecheck.load_audit(f"fixes/audits/{name}").results["cue-conflict"].warnings
        assert any("flatters" in warning for warning in warnings) == (name == "auto")
        row = cuecheck.load_comparison("fixes").rows[name]
        assert row.measures["cue-conflict.shape_bias"].trained_on_edit == (name == "auto")


def test_allow_and_an_untrained_teacher_are_refused(shapes):
    with pytest.raises(cuecheck.InputError, match="remove texture, which allow= keeps"):
        mitigated(shapes, ["stylize"], allow=["texture"])
    with pytest.raises(cuecheck.InputError, match="needs a model that knows these classes"):
        mitigated(shapes, ["stylize"], {"stylize.target": "model"})
