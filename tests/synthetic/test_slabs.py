"""Slab data, its files, and the audit of vectors."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import cuecheck
from cuecheck.core.errors import InputError
from cuecheck.core.files import read_arrays
from cuecheck.data.npz import read_vectors
from cuecheck.synthetic.benchmark import read_record
from cuecheck.synthetic.slabs import Slabs, slab
from cuecheck.workflows.make import run_make

import helpers

FIXTURE = Path(__file__).parents[1] / "fixtures" / "slabs-v1"
SMALL = {"dimensions": 4, "train": 8, "val": 8, "test": 400}


class Reader(nn.Module):
    """Reads the linear coordinate, or else a coordinate of five slabs."""

    def __init__(self, file="slabs/test.npz", coordinate=0):
        super().__init__()
        self.register_buffer("axis", torch.tensor(read_vectors(file).rotation[coordinate]).float())
        self.linear = coordinate == 0

    def forward(self, rows):
        along = rows @ self.axis
        return along if self.linear else -(torch.pi * along / 0.44).cos()


def make(folder="slabs", overwrite=False, **settings):
    given = {"slabs": {**SMALL, **settings}}
    return run_make("slabs", folder, given, overwrite=overwrite, quiet=True)


def audit(model=None, file="slabs/test.npz", **options):
    return cuecheck.audit(model or Reader(), file, quiet=True, **options)


def unrotated(**settings):
    data = Slabs(**{**SMALL, "test": 4000, **settings}).make().splits["test"]
    return data.rows @ data.rotation.T, data.labels


@pytest.mark.parametrize(
    ("count", "width", "chances"),
    [
        (3, 1.6 / 3, [1 / 4, 1 / 2, 1 / 4]),
        (5, 0.24, [1 / 16, 1 / 4, 3 / 8, 1 / 4, 1 / 16]),
        (7, 0.8 / 7, [1 / 32, 1 / 8, 7 / 32, 1 / 4, 7 / 32, 1 / 8, 1 / 32]),
    ],
)
def test_slabs_have_the_published_widths_classes_and_weights(count, width, chances):
    labels = np.arange(20_000) % 2
    values = slab(labels, count, 0.1, np.random.default_rng(0))
    places = np.round(values / (width + 0.2)).astype(int)
    assert (places % 2 == labels).all()
    within = (values - places * (width + 0.2)) / width + 0.5
    assert 0 <= within.min() < within.max() <= 1
    assert stats.kstest(within, "uniform").pvalue > 1e-3
    assert np.bincount(places + count // 2) / len(labels) == pytest.approx(chances, abs=0.01)


@pytest.mark.parametrize(
    ("settings", "accuracy"),
    [({}, 1), ({"kind": "noisy-lms"}, 0.95), ({"kind": "noisy-lms", "noise_kind": "flip"}, 0.9)],
)
def test_the_linear_coordinate_allows_the_published_accuracy(settings, accuracy):
    coordinates, labels = unrotated(**settings)
    assert ((coordinates[:, 0] > 0) == labels).mean() == pytest.approx(accuracy, abs=0.008)
    assert (np.round(coordinates[:, 1:] / 0.44) % 2 == labels[:, None]).all()


@pytest.mark.parametrize(
    ("settings", "first"), [({"kind": "ms-5-7"}, 0.44), ({"kind": "ms"}, 2.2 / 7)]
)
def test_sets_without_a_linear_coordinate(settings, first):
    coordinates, labels = unrotated(k=7, **settings)
    assert (np.round(coordinates / [first, *[2.2 / 7] * 3]) % 2 == labels[:, None]).all()


def test_the_splits_share_a_rotation_and_a_mixture_undoes_it():
    make()
    train, test = (read_vectors(f"slabs/{split}.npz") for split in ("train", "test"))
    assert np.array_equal(train.rotation, test.rotation)
    assert np.abs(test.rotation).max() < 0.999
    hosts, donors = np.arange(9), np.arange(9, 18)
    expected = test.rows[hosts] @ test.rotation.T
    expected[:, [0, 2, 3]] = (test.rows[donors] @ test.rotation.T)[:, [0, 2, 3]]
    mixed = test.mixed(hosts, donors, test.coordinates("0,2-3"))
    assert mixed @ test.rotation.T == pytest.approx(expected, abs=1e-5)


def test_version_1_is_still_read_and_made():
    shutil.copytree(FIXTURE, "slabs")
    Path("slabs/test.npz").unlink()
    assert make(test=40) == read_record(FIXTURE / "benchmark.json")
    old, new = read_vectors(FIXTURE / "test.npz"), read_vectors("slabs/test.npz")
    assert new.rows == pytest.approx(old.rows, abs=1e-5)
    assert audit(file=FIXTURE / "test.npz").accuracy.value == 1


def test_overwriting_removes_only_what_the_record_owns():
    make()
    Path("slabs/train.csv").write_text("mine")
    with pytest.raises(InputError, match="holds another benchmark"):
        make(k=7)
    make(k=7, overwrite=True)
    assert Path("slabs/train.csv").read_text() == "mine"
    Path("slabs/train.csv").unlink()
    run_make(
        "dominoes",
        "slabs",
        {"dominoes": dict.fromkeys(("train", "val", "test"), 2)},
        overwrite=True,
        quiet=True,
    )
    assert not list(Path("slabs").glob("*.npz"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 4}, "3, 5 or 7"),
        ({"noise": 0.2}, "no effect on the kind 'lms'"),
        ({"margin": 0.25}, "no room for 5 slabs"),
        ({"train": 10**6, "dimensions": 4096}, "held in memory"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        make(**settings)
    assert not Path("slabs").exists()


def test_a_reader_of_the_simple_coordinate_is_flagged_and_its_twin_is_not():
    make()
    simple, twin = (audit(Reader(coordinate=c)).results["randomise"] for c in (0, 2))
    assert (simple.verdict, twin.verdict) == ("relies", "clear")
    for found, lost, kept in ((simple, "region", "rest"), (twin, "rest", "region")):
        assert found.estimates[f"{lost}_auroc"].value == pytest.approx(0.5, abs=0.04)
        assert found.estimates[f"{kept}_auroc"].value == 1
    assert audit(batch_size=7).results["randomise"].estimates["gap"] == simple.estimates["gap"]
    assert audit(allow="simple").results["randomise"].verdict == "measured"


def test_a_file_of_ones_own_needs_only_vectors_and_labels():
    labels = np.arange(300) % 3
    np.savez("own.npz", vectors=np.eye(3)[labels], labels=labels)
    found = audit(nn.Identity(), "own.npz", settings={"randomise.region": "0"})
    assert found.results["randomise"].estimates["clean_auroc"].value == 1
    assert found.results["randomise"].verdict == "clear"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": np.array(2)}, "Upgrade Cuecheck"),
        ({"format_version": np.array("one")}, "not a whole number"),
        ({"vectors": None}, "no array 'vectors'"),
        ({"vectors": np.zeros(40)}, "not a table of numbers"),
        ({"vectors": np.full((40, 4), 1e300)}, "NaN or infinite"),
        ({"vectors": np.array([{}], object)}, "cannot be read"),
        ({"labels": np.zeros(3, int)}, "40 vectors but 3 labels"),
        ({"labels": np.full(40, -1)}, "no output indices"),
        ({"labels": np.zeros(40, int)}, "one class only"),
        ({"labels": np.arange(40)}, "reach 39"),
        ({"rotation": np.ones((4, 4))}, "not an orthogonal 4x4"),
        ({"set_simple": np.array([4])}, "outside 0 to 3"),
        ({"set_simple": None}, "'simple' names no coordinates"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(change, message):
    arrays = read_arrays(FIXTURE / "test.npz") | change
    np.savez("bad.npz", **{name: values for name, values in arrays.items() if values is not None})
    with pytest.raises(InputError, match=message) as caught:
        audit(Reader(FIXTURE / "test.npz"), "bad.npz")
    assert "bad.npz" in str(caught.value)


def test_a_cut_file_is_refused():
    Path("cut.npz").write_bytes((FIXTURE / "test.npz").read_bytes()[:900])
    with pytest.raises(InputError, match=r"cut\.npz cannot be read"):
        audit(nn.Identity(), "cut.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probes": ["colour"]}, "colour probe needs images"),
        ({"budget": 5}, "budget= is for images"),
        ({"precision": "bf16"}, 'precision="bf16" is for images'),
        ({"settings": {"randomise.region": "4"}}, "from 0 to 3"),
        ({"settings": {"randomise.region": "0-3"}}, "every coordinate"),
        ({"allow": "simpel"}, "Did you mean 'simple'"),
        ({"model": nn.Linear(5, 2)}, r"takes \[rows, 4\]"),
        ({"model": helpers.stripe_model()}, "set up for images"),
    ],
)
def test_what_vectors_cannot_do_is_refused(options, message):
    make()
    with pytest.raises(InputError, match=message):
        audit(**options)


def test_the_command_writes_the_ordinary_record_and_report():
    make()
    for out, coordinate in (("simple", 0), ("twin", 2)):
        words = ["--model-arg", f"coordinate={coordinate}", "--out", out, "--fail-on", "relies"]
        done = helpers.command("audit", f"{__file__}:Reader", "slabs/test.npz", *words)
        assert done.exit_code == (out == "simple")
        assert "on 400 vectors" in done.stdout
    assert cuecheck.load_audit("simple").results["randomise"].details["coordinates"] == [0]
    assert "follow the features “simple” alone" in Path("simple/report.html").read_text("utf-8")
    comparison = cuecheck.compare("simple", "twin", out="both")
    assert comparison.rows["twin"].measures["randomise.gap"].verdict == "reduced"
    with pytest.raises(InputError, match="already holds an audit with another model"):
        audit(out="twin")


@pytest.mark.parametrize("data", ["slabs", "slabs/train.npz"])
def test_mitigate_refuses_vectors(data):
    make()
    with pytest.raises(InputError, match="holds vectors, where images are needed"):
        cuecheck.mitigate("builtin:small-cnn", data, quiet=True)
