import csv
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import cuecheck
from cuecheck.data.pooling import values_of
from cuecheck.synthetic.benchmark import read
from cuecheck.synthetic.coloured import Coloured
from cuecheck.workflows.make import run_make

import helpers

SPLITS = ("train", "val", "test")


def make(folder="out", seed=0, **settings):
    return run_make("coloured", folder, {"coloured": settings}, seed=seed, quiet=True)


def rows(name):
    with Path("out", f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def pixels(data):
    return read(data, np.arange(len(data)), (32, 32))[0].numpy()


@pytest.fixture(scope="module")
def greys(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("greys"), np.random.default_rng(0)
    for name in "0123":
        (folder / name).mkdir()
        for index in range(20):
            picture = random.integers(128, 256, (28, 28), np.uint8)
            Image.fromarray(picture).save(folder / name / f"{index}.png")
    return folder


@pytest.mark.parametrize(
    ("settings", "ranges"),
    [
        ({}, {"cross": (0, 0.55), "disc": (0.45, 1)}),
        ({"overlap": 1}, {"cross": (0, 1), "disc": (0, 1)}),
        (
            {"classes": ("ring", "cross", "disc"), "overlap": 0.25},
            {"ring": (0, 0.5), "cross": (0.25, 0.75), "disc": (0.5, 1)},
        ),
    ],
)
def test_frr_draws_green_from_each_classes_range_until_the_test(settings, ranges):
    made = Coloured(train=120, val=120, test=120, **settings).make(3)
    for split, data in made.splits.items():
        red, green, blue = pixels(data).max((2, 3)).T
        assert (red.min(), blue.max()) == (1, 0)
        for name, trained in ranges.items():
            low, high = (0, 1) if split == "test" else trained
            own = green[data.table["label"] == data.class_names.index(name)]
            assert stats.kstest(own, "uniform", (low, high - low)).statistic < 0.04
        if len(ranges) == 2:
            assert values_of(data, "colour") == ["yellow" if g > 0.5 else "red" for g in green]


def test_domainbed_has_the_published_rates():
    made = Coloured("domainbed", train=1200, val=12, test=12).make(1)
    data, classes = made.splits["train"], np.array(made.splits["train"].class_names)
    labels, domains = classes[data.table["label"]], np.array(values_of(data, "domain"))
    channels = pixels(data).any((2, 3))
    assert (channels[:, 0] != channels[:, 1]).all()
    assert not channels[:, 2].any()
    assert values_of(data, "colour") == ["green" if lit else "red" for lit in channels[:, 1]]
    twin = Coloured("domainbed", label_noise=0, train=1200, val=12, test=12).make(1)
    noisy = data.table["label"] != twin.splits["train"].table["label"]
    for name, rate in {"flip-10": 0.1, "flip-20": 0.2, "flip-90": 0.9}.items():
        own = domains == name
        assert own.sum() == 400
        assert (channels[own, 1] != (labels[own] == "low")).mean() == pytest.approx(rate, abs=0.01)
        assert noisy[own].mean() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("seed", range(2))
def test_paintings_of_one_image_share_a_unit_a_split_a_domain_and_a_label(greys, seed):
    make(seed=seed, variant="domainbed", data=greys, paintings=2, label_noise=0)
    origin = {row["path"]: Path(row["image"]) for row in rows("sources")}
    places = defaultdict(list)
    for split in SPLITS:
        for row in rows(split):
            places[origin[row["path"]]].append((row["unit"], split, row["domain"], row["label"]))
    assert len({own[0][0] for own in places.values()}) == len(places) == 80
    for file, (first, second) in places.items():
        assert first == second
        assert first[3] == ("low" if int(file.parent.name) < 2 else "high")
    assert set(cuecheck.load_images("out/train.csv").attribute_values) == {"colour", "domain"}


def test_a_painting_is_the_source_times_its_colour(greys):
    record = make(data=greys, classes="3,1")
    assert record.planted[0].details["green"] == {"3": [0, 0.55], "1": [0.45, 1]}
    origin = {row["path"]: Path(row["image"]) for row in rows("sources")}
    for row in rows("train"):
        painted = np.asarray(Image.open(Path("out", row["path"])), float)
        grey = np.asarray(Image.open(origin[row["path"]]), float)
        assert row["label"] == origin[row["path"]].parent.name
        np.testing.assert_array_equal(painted[..., 0], grey)
        green = painted[..., 1].sum() / grey.sum()
        np.testing.assert_allclose(painted[..., 1], green * grey, atol=0.7)
        assert green < 0.56 if row["label"] == "3" else green > 0.44


def test_the_command_writes_a_balanced_test_and_repeats_itself():
    counts = [word for split in SPLITS for word in ("--set", f"coloured.{split}=12")]
    for folder in ("out", "again"):
        assert helpers.command("make", "coloured", folder, *counts).exit_code == 0
    assert set(Counter((r["label"], r["colour"]) for r in rows("test")).values()) == {3}
    for file in Path("out").rglob("*.*"):
        assert file.read_bytes() == Path("again", *file.parts[1:]).read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": "ring,rnig"}, "no class 'rnig'"),
        ({"classes": "ring,ring"}, "two or more"),
        ({"label_noise": 0.1}, "coloured.variant=domainbed"),
        ({"variant": "domainbed", "overlap": 0.5}, "coloured.variant=frr"),
        ({"held_out": 0.2}, "coloured.data=DATA"),
        ({"data": True, "train": 20}, "counts drawn shapes"),
        ({"data": True, "variant": "domainbed", "held_out": 0.05}, "three domains"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(greys, settings, message):
    with pytest.raises(cuecheck.InputError, match=message):
        make(**({**settings, "data": greys} if "data" in settings else settings))
    assert not Path("out").exists()
