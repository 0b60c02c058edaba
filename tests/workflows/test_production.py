"""Images from production: how they are read, and that they help without leaking."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cuecheck
from cuecheck.core.errors import InputError
from cuecheck.core.spec import InputSpec
from cuecheck.data.imageset import ATTRIBUTE, TensorImages
from cuecheck.data.joining import JoinedImages
from cuecheck.training.schedule import TrainSettings
from cuecheck.workflows.mitigation.searching import Searcher
from cuecheck.workflows.mitigation.splits import checked, find_splits
from cuecheck.workflows.mitigation.start import start_from

import helpers
import places


def table(name, rows, headings=("path", "label")):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([headings, *rows])
    return name


@pytest.fixture
def files(places_file):
    """Writes train.csv, val.csv and test.csv, and returns 12 other images with their labels."""

    def rows(numbers):
        return [(places_file.with_name(f"{c}{n}.png"), c) for c in places.CLASSES for n in numbers]

    for name, numbers in {"train": range(20), "val": range(20, 23), "test": range(23, 26)}.items():
        table(f"{name}.csv", rows(numbers))
    return rows(range(46, 50))


def splits_with(**production):
    found = find_splits("train.csv", "test.csv", "val.csv", **production)
    return checked(found, helpers.quiet_run())


def test_unlabelled_images_are_the_same_set_whatever_labels_come_with_them(files):
    for number, (path, label) in enumerate(files):
        for folder in (Path("flat"), Path("classes", label)):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / f"{number}.png")
    odd = [(path, ["", "a|b", "#N/A"][n % 3], label) for n, (path, label) in enumerate(files)]
    sources = (
        "flat",
        "classes",
        table("bare.csv", [row[:1] for row in files[::-1]], ["path"]),
        table("right.csv", files),
        table("odd.csv", odd, ["path", "label", "kind"]),
        cuecheck.load_images("right.csv", columns={"attribute": "label"}),
    )
    sets = [splits_with(unlabelled=source).unlabelled for source in sources]
    assert len({data.fingerprint() for data in sets}) == 1
    for data in sets:
        batch = data.load(range(12), InputSpec((28, 28)))
        assert len(data) == 12
        assert not batch.labels.any()
        assert not batch.attributes


@pytest.mark.parametrize("option", ["unlabelled", "labelled"])
def test_production_images_that_overlap_the_test_set_are_refused(files, places_file, option):
    shutil.copy(places_file.with_name("b24.png"), "renamed.png")
    with pytest.raises(InputError, match=r"in 1 of its 13 images: 'renamed\.png'\. Learning"):
        splits_with(**{option: table("copy.csv", [*files, ("renamed.png", "b")])})

    headings = "path", "label", "patient_id"
    table("test.csv", [(*row, f"p{n}") for n, row in enumerate(files[::2])], headings)
    table("same.csv", [(*row, f"p{n + 5}") for n, row in enumerate(files[1::2])], headings)
    with pytest.raises(InputError, match=r"same\.csv shares an image or a unit with the test set"):
        splits_with(**{option: "same.csv"})

    Path("clinic").mkdir()
    copied = [(Path(shutil.copy(path, "clinic")).name, label, "p5") for path, label in files[1::2]]
    table("clinic/metadata.csv", copied, ("file_name", *headings[1:]))
    with pytest.raises(InputError, match="shares an image or a unit with the test set"):
        splits_with(**{option: "clinic"})


def test_validation_images_are_searched_even_if_they_share_names_with_training_images():
    train, val = (helpers.striped_images(count, seed=count) for count in (6, 3))
    splits = checked(find_splits(train, helpers.striped_images(2), val), helpers.quiet_run())
    (searched,) = Searcher(splits.train, splits.val, helpers.quiet_run()).sets(first=True)
    distinct = [len(np.unique(searched.table[column])) for column in ("id", "unit", "digest")]
    assert distinct == [len(train) + len(val)] * 3


def test_labels_that_are_handed_back_join_the_training_set_and_blank_rows_stay_unlabelled(files):
    rows = [(path, {0: " A", 4: "b", 5: "N/A"}.get(n, "")) for n, (path, _) in enumerate(files)]
    splits = splits_with(labelled=table("back.csv", rows), unlabelled=table("some.csv", files[:6]))
    assert (len(splits.labelled), len(splits.unlabelled)) == (2, 10)
    start = start_from(places.reader(), splits, TrainSettings(), helpers.quiet_run())
    assert np.bincount(start.train.table["label"]).tolist() == [30, 30, 20]
    spec, row = InputSpec((28, 28)), 60 + int(splits.labelled.table["label"].argmax())
    wanted = cuecheck.load_images(
        table("two.csv", [files[4], (files[0][0].with_name("a0.png"), "a")])
    )
    assert torch.equal(start.train.load([row, 0], spec).images, wanted.load([0, 1], spec).images)

    with pytest.raises(InputError, match=r"typo\.csv, line 3: 'bb' is no class of train\.csv"):
        splits_with(labelled=table("typo.csv", [files[0], (files[1][0], "bb")]))
    with pytest.raises(InputError, match="has no label filled in"):
        splits_with(labelled=table("blank.csv", [(path, "") for path, _ in files]))


def test_joined_images_keep_the_attributes_of_both_parts():
    def at(*sites):
        pixels, labels = torch.rand(len(sites), 3, 2, 2), torch.zeros(len(sites))
        return TensorImages(pixels, labels, "a", attributes={"site": sites})

    joined = JoinedImages(at("north", "south"), at("south", "", "east"))
    names = [*joined.attribute_values["site"], ""]
    sites = [names[code] for code in joined.table[ATTRIBUTE + "site"]]
    assert sites == ["north", "south", "south", "", "east"]
