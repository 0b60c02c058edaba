"""Dominoes, drawn and from the user's data."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cuecheck.core.errors import InputError
from cuecheck.core.spec import InputSpec
from cuecheck.data.loading import load_images
from cuecheck.data.pooling import values_of
from cuecheck.synthetic.benchmark import read
from cuecheck.synthetic.dominoes import Dominoes, paired
from cuecheck.workflows.make import run_make, save_benchmark

import scenes

TINY = {"train": 12, "val": 9, "test": 9}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """Flat pictures whose level tells the class and the picture."""
    root = tmp_path_factory.mktemp("halves")
    for half, side, names in (("digits", 28, "012"), ("photos", 40, "abc")):
        for kind, name in enumerate(names):
            (root / half / name).mkdir(parents=True)
            for index in range(14):
                level = 50 * (kind + 1) + index
                Image.new("L", (side, side), level).save(root / half / name / f"{index}.png")
    return {"simple": root / "digits", "complex": root / "photos"}


@given(st.integers(2, 7), st.integers(1, 60), st.floats(0, 1))
def test_agreement_is_exact_and_every_kind_is_used_equally(kinds, count, agreement):
    labels, simple = paired(kinds, count, agreement)
    assert np.bincount(labels).tolist() == np.bincount(simple).tolist() == [count] * kinds
    assert (labels == simple).sum() == kinds * round(agreement * count)


def test_drawn_dominoes_read_back_with_their_masks_and_groups():
    classes = ("ring", "cross", "disc")
    made = Dominoes(complex_classes=classes, independent=("test",), **TINY).make()
    record = save_benchmark(made, "out")
    assert {(g.label, g.attributes["simple"]) for g in record.splits["train"].groups} == {
        ("ring", "bar_0"),
        ("cross", "bar_60"),
        ("disc", "bar_120"),
    }
    assert [group.images for group in record.splits["test"].groups] == [1] * 9
    saved, held = load_images("out/test.csv"), made.splits["test"]
    (images, masks), (expected, _) = (read(d, np.arange(9), (64, 32)) for d in (saved, held))
    torch.testing.assert_close(images, expected)
    assert values_of(saved, "simple") == values_of(held, "simple")
    assert (saved.table["label"] == held.table["label"]).all()
    assert masks["simple"][:, :, :32].all()
    assert torch.equal(masks["complex"], masks["simple"].flip(2))
    assert torch.equal(masks["complex"], ~masks["simple"])


def test_own_halves_pair_in_the_order_given_and_no_picture_serves_twice(own):
    settings = {**own, "simple_classes": "0,2", "complex_classes": "c,a"}
    run_make("dominoes", "out", {"dominoes": settings}, quiet=True)
    data = load_images("out/train.csv")
    images = 255 * data.load(range(len(data)), InputSpec((64, 32))).images[:, 0]
    digit, photo = (images[:, row, 16].round().long() // 50 - 1 for row in (16, 48))
    labels = [data.class_names[label] for label in data.table["label"]]
    assert Counter(zip(labels, digit.tolist(), photo.tolist(), strict=True)) == {
        ("c", 0, 2): 10,
        ("a", 2, 0): 10,
    }
    assert (images[:, :32] > 0).sum((1, 2)).unique().tolist() == [28 * 28]
    assert (images[:, 2:30, 2:30] > 0).all()
    files = [file for row in scenes.read_rows(Path("out/sources.csv"))[1:] for file in row[1:]]
    assert len(set(files)) == len(files) == 4 * 14


def test_one_half_may_be_drawn(own):
    made = Dominoes(simple=own["simple"], train=6).make()
    assert made.splits["train"].class_names == ("cross", "ring", "triangle")
    assert [len(data) for data in made.splits.values()] == [6, 6, 6]


@pytest.mark.parametrize(
    ("halves", "settings", "message"),
    [
        ((), {"simple_classes": "0,1"}, "no effect on a drawn half"),
        ((), {"complex_classes": "ring,rung"}, "no drawn shape"),
        ((), {"complex_classes": "ring,ring"}, "repeats a class"),
        ((), {"independent": "tests"}, "Did you mean 'test'"),
        ((), {"independent": "test", "test": 2}, "Raise dominoes.test"),
        (("simple",), {"simple_classes": "0,7"}, "no class '7'"),
        (("simple",), {"simple_classes": "0"}, "two or more"),
        (("simple", "complex"), {"simple_classes": "0,1"}, "equally many classes"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(own, halves, settings, message):
    settings = {**{half: own[half] for half in halves}, **settings}
    with pytest.raises(InputError, match=message):
        run_make("dominoes", "out", {"dominoes": settings}, quiet=True)
    assert not Path("out").exists()
