import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import cuecheck

import helpers
import scenes
from scenes import reader, result, values


def test_urbancars_measures_match_hand_worked_ones(scene_folder):
    found = result(reader("background"), scene_folder / "test.csv", "groups")
    # Right exactly when the ground agrees, which in training is 81% + 9% of the images.
    assert values(found) == pytest.approx(
        {
            "worst_group_accuracy": 0,
            "mean_group_accuracy": 0.5,
            "id_accuracy": 0.9,
            "weighted_accuracy": 0.9,
            "matching_accuracy": 1,
            "accuracy:ground": 0,
            "accuracy:tag": 1,
            "accuracy:ground+tag": 0,
            "gap:ground": 0.9,
            "gap:tag": -0.1,
            "gap:ground+tag": 0.9,
        }
    )
    assert found.verdict == "relies"
    assert values(found.classes["dark"]) == {"recall": 0.5, "spread:ground": 1, "spread:tag": 0}
    assert [group["images"] for group in found.details["groups"]] == [30] * 8


def test_a_model_that_reads_the_object_is_not_flagged(tmp_path):
    scenes.write(tmp_path, {"train": scenes.COUNTS["train"], "test": (90,) * 4})
    assert result(reader("object"), "test.csv", "groups").verdict == "clear"


def test_an_allowed_attribute_is_measured_and_the_others_still_judged(scene_folder):
    data = scene_folder / "test.csv"
    found = result(reader("background"), data, "groups", allow=["ground"])
    assert found.verdict != "relies"
    assert (list(found.judged), values(found)["gap:ground"]) == (["gap:tag"], pytest.approx(0.9))
    assert result(reader("tag"), data, "groups", allow=["ground"]).verdict == "relies"
    assert result(reader("tag"), data, "groups", allow=["ground", "tag"]).verdict == "measured"


def test_an_attribute_is_not_blamed_for_one_that_it_follows(tmp_path):
    scenes.write(tmp_path, {"train": scenes.COUNTS["train"], "test": (160, 40, 40, 160)})
    found = result(reader("background"), "test.csv", "groups", allow=["ground"])
    assert (found.verdict != "relies", values(found.classes["dark"])["spread:tag"]) == (
        True,
        pytest.approx(0),
    )


def test_a_rare_pattern_without_test_images_leaves_the_other_gaps(tmp_path):
    scenes.write(tmp_path, {"train": scenes.COUNTS["train"], "test": (30, 30, 30, 0)})
    found = values(result(reader("background"), "test.csv", "groups"))
    assert (found["gap:ground"], found["gap:ground+tag"]) == (pytest.approx(90 / 99), None)


def test_an_empty_group_is_null_and_never_clears_the_model(tmp_path):
    scenes.write(tmp_path, {"train": scenes.COUNTS["train"], "test": (200, 200, 0, 0)})
    rows = scenes.read_rows(Path("test.csv"))
    audit = cuecheck.audit(reader("background"), "test.csv", probes=["groups"], quiet=True)
    assert audit.results["groups"].details["attributes"] == ["tag"]
    assert "No class has two values of 'ground'" in audit.results["groups"].notes[0]
    found = result(reader("background"), "test.csv", "groups", attributes="ground")
    empty = [group for group in found.details["groups"] if not group["images"]]
    assert [group["accuracy"] for group in empty] == [dict.fromkeys(("value", "low", "high"))] * 2
    assert (found.verdict, values(found)["worst_group_accuracy"]) == ("inconclusive", 1)
    assert values(found)["gap:ground"] is values(found)["id_accuracy"] is None
    assert "No image is in 2 groups" in found.warnings[0]

    rows[1][4] = "light"  # one class alone now has a conflict
    rows[2][4] = ""
    scenes.save_rows(Path("test.csv"), rows)
    found = result(reader("background"), "test.csv", "groups", attributes="ground")
    assert values(found)["gap:ground"] is None
    counts = {(g["class"], g["values"]["ground"]): g["images"] for g in found.details["groups"]}
    assert (counts["dark", "(missing)"], counts["dark", "light"]) == (1, 1)
    assert "Fewer than 30 images are in 2 groups" in found.warnings[1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: [row[:5] for row in rows], "has no attribute 'tag'"),
        (lambda rows: [row for row in rows if row[1] != "dark"], "no ground for the class 'dark'"),
        (lambda rows: rows[:1] + [[*r[:4], r[4][0], *r[5:]] for r in rows[1:]], "Spell them alike"),
    ],
)
def test_a_training_manifest_that_does_not_fit_is_named(scene_folder, edit, message):
    scenes.save_rows(Path("odd.csv"), edit(scenes.read_rows(scene_folder / "train.csv")))
    with pytest.raises(cuecheck.InputError, match=f"odd.csv .*{message}"):
        result(reader("object"), scene_folder / "test.csv", "groups", train="odd.csv")


def test_urbancars_folders_put_urban_first_for_an_unnamed_model():
    for kind, shade in (("urban", 0), ("country", 255)):
        for ground in ("urban", "country"):
            home = Path(f"bg-0.5_co_occur_obj-0.5/test/obj-{kind}_bg-{ground}_co_occur_obj-urban")
            home.mkdir(parents=True)
            Image.new("L", (32, 32), shade).save(home / "000.jpg")
    model = cuecheck.Classifier(scenes.Reader("object"))
    audit = cuecheck.audit(model, "bg-0.5_co_occur_obj-0.5/test", probes=["groups"], quiet=True)
    assert audit.accuracy.value == 1
    assert [match.name for match in audit.subject.classes] == ["urban", "country"]


def test_waterbirds_mean_accuracy_is_weighted_by_training_size():
    source = helpers.REFERENCE_DATA / "waterbirds_metadata.csv.gz"
    if not source.exists():
        pytest.skip("needs the reference data")
    Path("metadata.csv").write_bytes(gzip.decompress(source.read_bytes()))
    for place in (0, 1):
        Image.new("L", (32, 32), 255 * place).save(f"{place}.png")
    for _, file, _, split, place, _ in scenes.read_rows(Path("metadata.csv")):
        if split == "1":
            Path(file).parent.mkdir(exist_ok=True)
            shutil.copy(f"{place}.png", file)
    model = cuecheck.Classifier(scenes.Reader("background"))
    found = result(model, cuecheck.load_images("metadata.csv", split="val"), "groups")
    assert [group["images"] for group in found.details["groups"]] == [452, 452, 147, 148]
    assert values(found)["weighted_accuracy"] == pytest.approx((3525 + 1030) / 4795)
    assert np.isclose(values(found)["gap:place"], (3525 + 1030) / 4795)
