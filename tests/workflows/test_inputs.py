"""Users' data from end to end: datasets, reading options, awkward sizes, ids and text."""

import csv
import json
import os
import pickle
import re
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import cuecheck
from cuecheck.data.imageset import TensorImages

import helpers
import scenes
from helpers import command

NAMES = ("-ve <blink>AC/DC", "=R&D [left]'\"\x1b[2J 猫")


def items(counts, seed=0, **fields):
    """Dark and light images in turn at two sites. A later call draws the same ones."""
    random = np.random.default_rng(seed)
    return [
        {
            "image": (random.integers(0, 60, (32, 32, 3)) + 190 * label).astype(np.uint8),
            "label": scenes.CLASSES[label],
            "site": "ns"[number % 2],
            **fields,
        }
        for label, count in enumerate(counts)
        for number in range(count)
    ]


def write(listed, name="m.csv", save=lambda file, pixels: Image.fromarray(pixels).save(file)):
    rows = [["path", "label", *sorted(listed[0].keys() - {"image", "label", "path"})]]
    for number, item in enumerate(listed):
        save(file := item.get("path", f"{Path(name).stem}{number}.png"), item["image"])
        rows.append([file, *(item[heading] for heading in rows[0][1:])])
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return name


def normalising():
    """Its batch norm sees one value an image, so a training batch of one would crash it."""
    layers = nn.Conv2d(3, 4, 32), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2)
    return cuecheck.Classifier(nn.Sequential(*layers), scenes.CLASSES, size=32)


def mitigated(train, batch_size=16, remedies=("group-dro",), **options):
    settings = {"train": {"steps": 3, "batch_size": batch_size}}
    asked = {"remedies": remedies, "probes": ["groups"], "settings": settings, "quiet": True}
    comparison = cuecheck.mitigate(normalising(), train, **asked, **options)
    assert not any(row.failure or row.failed_probes for row in comparison.rows.values())
    return comparison


def test_a_dataset_is_audited_as_its_files_are(tmp_path):
    scenes.write(tmp_path, {"test": (12, 0, 12, 0)})
    heading, *rows = scenes.read_rows(Path("test.csv"))
    columns = dict(zip(heading, map(list, zip(*rows, strict=True)), strict=True))
    source = datasets.Dataset.from_dict(columns)
    for name in ("path", "mask", "mask_tag"):
        source = source.cast_column(name, datasets.Image())
    ours, files = (
        cuecheck.audit(scenes.reader("tag"), data, probes=["groups", "region"], quiet=True)
        for data in (source, "test.csv")
    )
    assert ours.accuracy == files.accuracy
    assert ours.results["groups"].details["groups"] == files.results["groups"].details["groups"]
    assert ours.results["region"].verdict == files.results["region"].verdict == "relies"


def test_a_dataset_is_scanned():
    found = cuecheck.scan(items((40, 40)), scans=["colour-statistics"], out="out", quiet=True)
    assert found.results["colour-statistics"].estimates["balanced_accuracy"].value == 1


def test_a_dictionary_of_datasets_gives_all_three_splits():
    listed = items((20, 20))
    parts = {
        "train": listed[:-2:2],
        "validation": listed[1::4],
        "test": listed[3::4][:8] + listed[-2:-1],
    }
    comparison = mitigated(parts, remedies=["cutmix"])
    assert (comparison.validation_images, comparison.images) == (10, 9)
    assert not any("shared" in warning for warning in comparison.warnings)  # though their ids are


@pytest.mark.parametrize(("counts", "batch_size"), [((2, 1), 16), ((9, 8), 16), ((12, 1), 2)])
def test_training_takes_awkward_sizes(counts, batch_size):
    comparison = mitigated(items(counts), batch_size, val=items((1, 1), 1), test=items((3, 2), 2))
    assert (comparison.images, set(comparison.rows)) == (5, {"erm", "group-dro"})


@pytest.mark.parametrize(
    ("counts", "fields"), [((1, 0), {}), ((1, 1), {}), ((12, 1), {}), ((9, 8), {"unit": "p"})]
)
def test_an_audit_of_too_little_counts_it_and_settles_nothing(counts, fields):
    audit = cuecheck.audit(
        scenes.reader("object"),
        items(counts, **fields),
        out="out",
        quiet=True,
    )
    assert (audit.images.used, audit.accuracy.value) == (sum(counts), 1)
    assert not audit.failed_probes()
    assert not audit.probes_with(["relies", "clear"])


def test_a_skipped_image_is_in_no_probe():
    write(items((6, 6)))
    Path("m3.png").write_bytes(b"")
    probes = ["groups", "watermark", "colour"]
    audit = cuecheck.audit(
        scenes.reader("object"), "m.csv", probes=probes, skip_unreadable=True, quiet=True
    )
    kept = set(np.delete(cuecheck.load_images("m.csv").table["id"], 3))
    assert [set(audit.arrays[f"tables/{name}.npz"]["id"]) for name in probes] == [kept] * 3
    assert "1 of 3 in 'dark, site s'" in audit.subject.data.notes[-1]


def grouped(classes, sites):
    count = max(classes, sites, 60)
    attributes = {"site": [f"site {row % sites}" for row in range(count)]}
    labels, names = torch.arange(count) % classes, list(map(str, range(classes)))
    images = TensorImages(torch.rand(count, 3, 28, 28), labels, names, attributes=attributes)
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, classes))
    options = {"probes": ["groups"], "out": "out", "quiet": True}
    return cuecheck.audit(cuecheck.Classifier(model, size=28), images, **options)


def test_the_worst_fifty_groups_are_shown_and_a_group_of_one_is_no_certainty():
    with pytest.raises(cuecheck.InputError, match="10,100 groups, and the limit is 10,000"):
        grouped(100, 101)
    groups = grouped(2, 31).results["groups"].details["groups"]
    assert (len(groups), all(group["few"] for group in groups)) == (62, True)
    assert Path("out/report.html").read_text("utf-8").count("<small>few</small>") == 50
    right = next(g for g in groups if g["images"] == 1 == g["accuracy"]["value"])
    assert right["accuracy"]["low"] < 0.25


def test_outcomes_are_kept_and_never_all_the_logits():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 21_843))
    found = helpers.quiet_run().predict(
        cuecheck.Classifier(model, size=32), helpers.striped_images(4)
    )
    assert {values.shape for values in found.values()} == {(12,)}


def twelve_bit(file, pixels):
    np.save(Path("images", file), pixels.astype(np.uint16) * 16)


@pytest.mark.parametrize("words", [["audit"], ["scan"], ["mitigate"], ["mitigate", "domains"]])
def test_every_command_takes_the_reading_options(words):
    Path("images").mkdir()
    listed = [{**item, "path": f"{n}.npy"} for n, item in enumerate(items((20, 20)))]
    write(listed, save=twelve_bit)
    heading, *rows = scenes.read_rows(Path("m.csv"))
    scenes.save_rows(Path("test.csv"), [heading, *rows[:3], *rows[-3:]])
    Path("mine.py").write_text("from numpy import load as read")
    reading = "--root", "images", "--loader", "mine.py:read", "--value-range", "0,4095", "--json"
    training = "builtin:small-cnn", "m.csv", "--remedy", "erm", "--set", "train.steps=1"
    given = {
        "audit": [*scenes.model("object"), "m.csv", "--probe", "groups"],
        "scan": ["m.csv", "--scan", "borders"],
        "mitigate": [*training, "--test", "test.csv", "--probe", "groups"],
        "domains": [*training, "--leave-one-domain-out", "--column", "domain=site"],
    }[words[-1]]
    refused = command(words[0], *given, *reading, "--max-pixels", 1023)
    assert ".npy cannot be read: 1,024 pixels, over the limit of 1,023" in refused.stderr
    done = command(words[0], *given, *reading)
    assert done.exit_code == 0, done.stderr
    for note in ("the loader mine.py:read", "0 is black and 4095 is white"):
        assert note in done.stdout
    if words == ["audit"]:
        assert json.loads(done.stdout)["accuracy"]["value"] == 1


class Marker:
    """Unpickling it would make the folder `ran`."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "words",
    [
        ["objects.npz"],
        ["pickled.parquet"],
        ["images.csv"],
        ["m.csv", "--classes", "code.txt"],
        ["m.csv", "--config", "pickled.toml"],
        ["m.csv", "--probe", "frequency", "--set", "frequency.masks=pickled.pkl"],
        ["m.csv", "--probe", "frequency", "--set", "frequency.masks=objects.npz"],
        ["m.csv", "--probe", "overlay", "--set", "overlay.image=pickled.png"],
    ],
    ids=lambda words: words[-1],
)
def test_no_data_file_runs_code(words):
    write(items((6, 6)))
    for suffix in ("parquet", "toml", "pkl", "png"):
        Path(f"pickled.{suffix}").write_bytes(pickle.dumps(Marker()))
    objects = np.array([Marker()])
    np.savez("objects.npz", x=objects, y=objects, masks=objects, class_names=objects)
    Path("code.txt").write_text("['dark', __import__('os').mkdir('ran')]")
    Path("images.csv").write_text("path,label\npickled.png,dark\n")
    done = command("audit", *scenes.model("object"), *words)
    assert (done.exit_code, Path("ran").exists()) == (2, False)
    assert re.search(r"(pickled|objects|code)\.", done.stderr.splitlines()[-1])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.text += text


def test_users_text_stays_text_in_every_output():
    label, tag = dict(zip(scenes.CLASSES, NAMES, strict=True)), "<blink>"
    listed = [
        {
            "image": item["image"],
            "label": label[item["label"]],
            f"@{tag}": f"+{item['site']}{tag}",
            "split": "test" if number % 3 else "train",
            "unit": f"={number % 39 or 1}",
        }
        for number, item in enumerate(items((40, 40)))
    ]
    write(listed)
    quick = "--set", "frequency.steps=2", "--split", "test"
    training = "builtin:small-cnn", "m.csv", "--set", "train.steps=1", "--remedy", "subg"
    runs = [
        command("audit", *scenes.model("object"), "m.csv", *quick, "--out", "out/audit"),
        command("scan", "m.csv", "--out", "out/scan"),
        command("mitigate", *training, "--probe", "groups", "--out", "out/fixes"),
    ]
    assert [done.exit_code for done in runs] == [0, 0, 0]
    assert not any("\x1b" in done.output for done in runs)
    assert "=R&D [left]'\"\\x1b[2J 猫" in runs[0].stderr
    for page in map(Page, Path("out").rglob("*.html")):
        assert ("blink" in page.tags, tag in page.text) == (False, True)
    assert not [path for path in Path("out").rglob("*") if re.search("AC|DC|R&D", path.name)]
    for path in Path("out").rglob("*.npz"):
        with np.load(path, allow_pickle=False) as arrays:
            assert all(values.dtype != object for values in arrays.values())
    tables = list(Path("out").rglob("*.csv"))
    assert len(tables) >= 2
    for path in tables:
        cells = [cell for row in csv.reader(path.read_text("utf-8").splitlines()) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))], path
    held_out = cuecheck.load_audit("out/scan").results["duplicates"].details["audit"][3]
    assert set(cuecheck.load_images(held_out).class_names) == {item["label"] for item in listed}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_file_names_that_are_not_text_are_escaped():
    for number, item in enumerate(items((3, 3))):
        folder = Path("d", os.fsdecode(item["label"].encode() + b"\xe9"))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(item["image"]).save(folder / os.fsdecode(b"\xff\n%d.png" % number))
    (folder / os.fsdecode(b"\xfe\x1b.png")).touch()
    model = scenes.model("object")
    assert "\\udcfe\\x1b.png cannot be read" in command("audit", *model, "d").stderr
    shutil.copytree("d", "t", ignore=shutil.ignore_patterns("*[0134].png"))
    training = "builtin:small-cnn", "d", "--test", "t", "--set", "train.steps=1", "--remedy", "erm"
    for words in (["audit", *model, "d"], ["mitigate", *training]):
        done = command(*words, "--probe", "colour", "--skip-unreadable")
        assert done.exit_code == 0, done.stderr
    audit = cuecheck.load_audit("cuecheck-audit")
    assert (audit.accuracy.value, audit.images.used) == (1, 6)
    assert audit.images.skipped[0].path == "light\\udce9/\\udcfe\x1b.png"
