"""The background and region probes, on models that read one known part of a scene."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import TensorImages
from cuecheck.probing import donors

import helpers
import places
import scenes
from scenes import reader, result, values


@pytest.fixture
def folder(scene_folder):
    return Path(shutil.copytree(scene_folder, "scenes"))


def change(manifest, column, cells):
    rows = scenes.read_rows(manifest)
    for row, cell in cells.items():
        rows[row][rows[0].index(column)] = cell
    scenes.save_rows(manifest, rows)


@pytest.mark.parametrize("part", ["object", "background", "tag"])
def test_each_probe_flags_its_own_part_alone(scene_folder, part):
    for probe, own in (("background", "background"), ("region", "tag")):
        found = result(reader(part), scene_folder / "test.csv", probe)
        assert found.verdict == ("relies" if part == own else "clear")
        # Training images agree with their class 90% of the time, and a random class's 50%.
        assert values(found)["gap"] == pytest.approx(0.4 if part == own else 0, abs=0.06)
        assert "training images" in found.notes[0]


def test_background_only_and_object_only_show_what_they_say(scene_folder):
    data = scene_folder / "train.csv"
    ground, thing = (
        values(result(reader(p), data, "background")) for p in ("background", "object")
    )
    assert (ground["background_only_accuracy"], ground["object_only_accuracy"]) == (0.9, 0.5)
    assert thing["object_only_accuracy"] == 1
    assert thing["background_only_accuracy"] == pytest.approx(0.9, abs=0.02)  # tiled over


def test_a_balanced_set_without_training_images_is_warned_of(folder):
    (folder / "train.csv").rename(folder / "other.csv")
    found = result(reader("background"), folder / "test.csv", "background")
    assert found.verdict == "inconclusive"
    assert result(reader("tag"), folder / "test.csv", "region").verdict == "inconclusive"
    assert "background.donors=FILE" in found.warnings[0]
    named = result(
        reader("background"), folder / "test.csv", "background", donors=folder / "other.csv"
    )
    assert (named.verdict, named.warnings) == ("relies", [])


def test_a_bad_training_image_costs_only_itself(folder):
    (folder / "train" / "1.png").write_bytes(b"")
    found = result(reader("tag"), folder / "test.csv", "region")
    assert (found.verdict, "199 training images" in found.notes[0]) == ("relies", True)


def test_a_blank_region_cell_means_none_and_never_clears(folder):
    rows = scenes.read_rows(folder / "train.csv")
    change(folder / "train.csv", "mask_tag", {n: "" for n, r in enumerate(rows) if r[5] == "dark"})
    flagged, quiet = (result(reader(p), folder / "train.csv", "region") for p in ("tag", "object"))
    assert (flagged.verdict, flagged.details["regions"]) == ("relies", {"tag": 200})
    assert (quiet.verdict, "100 images" in quiet.warnings[0]) == ("inconclusive", True)


def test_a_named_region_stays_with_the_object_unless_it_is_included(scene_folder):
    data = scene_folder / "test.csv"
    assert result(reader("tag"), data, "background").details["staying"] == ["tag"]
    assert result(reader("tag"), data, "background", includes="tag").verdict == "relies"


def test_a_report_without_images_names_no_file(folder):
    change(folder / "test.csv", "mask", {7: ""})
    options = {"probes": ["background"], "no_images": True, "out": "out", "quiet": True}
    cuecheck.audit(reader("object"), folder / "test.csv", **options)
    page = Path("out/report.html").read_text("utf-8")
    assert ("mask is missing" in page, "7.png" in page) == (True, False)


def test_boxes_and_the_proxy_stand_in_for_masks(folder):
    rows = [row[:2] for row in scenes.read_rows(folder / "train.csv")]
    scenes.save_rows(folder / "bare.csv", rows)
    scenes.save_rows(
        folder / "boxes.csv", [[*rows[0], "box"]] + [[*r, "10 10 22 22"] for r in rows[1:]]
    )
    for name, kind in (("boxes", "boxes"), ("bare", "proxy")):
        flagged, quiet = (
            result(reader(p), folder / f"{name}.csv", "background")
            for p in ("background", "object")
        )
        assert (flagged.verdict, quiet.verdict, flagged.details["masks"]) == (
            "relies",
            "clear",
            kind,
        )
        assert any("proxy" in note for note in flagged.notes) == (kind == "proxy")


def test_missing_and_empty_masks_are_left_out_and_counted(folder):
    Image.new("L", (32, 32)).save(folder / "blank.png")
    change(folder / "test.csv", "mask", {1: "", 2: "blank.png", 3: "blank.png"})
    found = result(reader("object"), folder / "test.csv", "background")
    assert (found.details["images"], found.details["left_out"]) == (237, 3)
    assert found.notes[:2] == [
        "Left out 1 image whose object mask is missing. Files: 'test/1.png'.",
        "Left out 2 images whose object mask is empty. Files: 'test/2.png', 'test/3.png'.",
    ]


def test_no_usable_mask_is_a_skip_or_an_error_and_never_a_number(folder):
    for name in ("object", "tag"):
        Image.new("L", (32, 32)).save(folder / f"{name}.png")
    options = {"settings": {"frequency.steps": 1}, "quiet": True}
    audit = cuecheck.audit(reader("object"), folder / "test.csv", **options)
    for probe in ("background", "region"):
        assert (audit.results[probe].status, audit.results[probe].estimates) == ("skipped", {})
        with pytest.raises(cuecheck.InputError, match=r"test\.csv has no usable"):
            result(reader("object"), folder / "test.csv", probe)
    assert "silhouette_accuracy" not in audit.results["texture"].estimates


def test_a_mask_that_cannot_be_read_stops_the_audit_or_is_listed(folder):
    change(folder / "test.csv", "mask", {5: "gone.png"})
    words = "audit", *scenes.model("object"), folder / "test.csv", "--probe", "background"
    done = helpers.command(*words)
    assert done.exit_code == 2
    assert "gone.png cannot be used as a mask: no such file" in done.stderr
    assert "Accuracy" not in done.stderr
    assert helpers.command(*words, "--skip-unreadable").exit_code == 0
    assert cuecheck.load_audit("cuecheck-audit").results["background"].details["left_out"] == 1


def test_a_changed_mask_is_never_answered_from_the_cache(folder):
    words = "audit", *scenes.model("tag"), folder / "test.csv", "--probe", "region"
    assert helpers.command(*words, "--fail-on", "relies").exit_code == 1
    Image.open(folder / "tag.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(
        folder / "tag.png"
    )
    assert "already holds an audit" in helpers.command(*words).stderr
    assert helpers.command(*words, "--fail-on", "relies", "--overwrite").exit_code == 0


def test_donors_are_of_the_right_class_and_never_of_the_same_unit():
    labels = torch.tensor([0] * 40 + [1] * 20 + [2] * 4)
    data = TensorImages(torch.rand(64, 3, 32, 32), labels, "abc")
    data = data.with_table(data.table.with_columns(unit=np.arange(64) // 4))
    pairing = donors.pair(data, None, InputSpec((32, 32)), helpers.quiet_run())
    batch = pairing.data.load(range(len(pairing.data)), InputSpec((32, 32)))
    same, other = pairing.same.lent_to(batch), pairing.random.lent_to(batch)
    assert len(batch.ids) == 60
    assert "4 images" in pairing.notes[0]
    assert torch.equal(same.labels, batch.labels)
    assert np.bincount(other.labels).tolist() == pytest.approx([20, 20, 20], abs=1)
    assert all((lent.ids // 4 != batch.ids // 4).all() for lent in (same, other))
    assert len(same.ids.unique()) > 45


def test_automatic_masks_find_a_background_shortcut_and_are_called_model_made(
    colour_helper, places_file
):
    found = result(places.reader(water=1), places_file, "background", masks="automatic")
    assert (found.verdict, found.details["masks"]) == ("relies", "automatic")
    assert "model-made" in found.notes[0]
    assert result(places.reader(), places_file, "background", masks="automatic").verdict == "clear"


def test_a_mask_model_that_cannot_be_loaded_is_named(folder):
    Path("empty").mkdir()
    with pytest.raises(cuecheck.InputError, match="empty cannot be loaded"):
        result(
            reader("object"),
            folder / "test.csv",
            "background",
            masks="automatic",
            mask_model="empty",
        )
