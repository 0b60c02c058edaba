from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from cuecheck.cues.capture.scans import jpeg_quality
from cuecheck.data.decoder import Decoder
from cuecheck.scanning import copies, judging, survey
from cuecheck.scanning.judging import class_sums
from cuecheck.scanning.survey import Views

import scanned


def view_of(file):
    return survey.view_of(Decoder().read(Path(file)))


class Ridged:
    """A covariance estimator for scikit-learn."""

    def __init__(self, ridge):
        self.ridge = ridge

    def fit(self, values):
        self.covariance_ = np.cov(values.T, bias=True) + self.ridge * np.eye(values.shape[1])


def test_the_learner_predicts_as_scikit_learn_does_fold_by_fold():
    draw, labels = np.random.default_rng(0), np.arange(300) % 3
    values = draw.normal(size=(300, 5)) @ draw.normal(size=(5, 5)) + np.eye(5)[labels]
    design = judging.Design.of(labels, np.arange(300), seed=0)
    found = judging.cross_validate(values.astype(np.float32), design)
    for fold in range(judging.FOLDS):
        held = design.folds == fold
        reference = LinearDiscriminantAnalysis("lsqr", covariance_estimator=Ridged(0.02 + 5 / 240))
        chances = reference.fit(values[~held], labels[~held]).predict_proba(values[held])
        assert np.array_equal(found["prediction"][held], chances.argmax(1))
        own = chances[np.arange(60), labels[held]]
        assert found["lift"][held] == pytest.approx(3 * own, abs=1e-4)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 12)), min_size=2, max_size=60))
def test_units_stay_whole_and_rivals_are_other_classes(rows):
    labels, units = np.array([*rows, (6, 0), (7, 1)]).T
    labels = np.unique(labels, return_inverse=True)[1]
    design = judging.Design.of(labels, units, seed=1)
    assert all(len(set(design.folds[units == unit])) == 1 for unit in units)
    assert set(design.permuted) == set(labels)
    assert (design.steps % design.classes > 0).all()
    sums = class_sums(np.ones((len(labels), 1)), labels, design.classes)
    assert np.array_equal(sums[:, 0], np.bincount(labels))


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), min_size=1, max_size=40))
def test_linked_sets_are_scipys_components(pairs):
    one, other = np.array(pairs).T
    found = copies.linked(np.arange(30), one, other)
    graph = coo_array((np.ones(len(one)), (one, other)), shape=(30, 30))
    expected = connected_components(graph, directed=False)[1]
    assert np.array_equal(found[:, None] == found, expected[:, None] == expected)
    assert (found <= np.arange(30)).all()


def sets_of(files):
    views = Views([view_of(file) for file in files], np.zeros(len(files), int))
    return copies.find_copies(np.array([view.digest for view in views.each]), views.sketches())


def test_resized_and_recompressed_copies_are_found(tmp_path):
    images = [Image.fromarray(pixels) for pixels in scanned.photos(20, side=96)]
    for row, image in enumerate(images):
        scanned.write(tmp_path / f"a{row:02}.png", image)
        size = [(48, 48), (150, 120), (96, 96)][row % 3]
        scanned.write(tmp_path / f"b{row:02}.jpg", image.resize(size), quality=70)
    assert sets_of(sorted(tmp_path.glob("*.*g"))).tolist() == [*range(20), *range(20)]


def plain(kind, draw):
    down, across = np.mgrid[:64, :64] - draw.uniform(24, 40, (2, 1, 1))
    levels = {
        "flat": np.full((64, 64), 128.0),
        "slope": 128 + draw.uniform(1, 1.5) * across,
        "blob": 200 - 150 * np.exp(-(down**2 + across**2) / draw.uniform(200, 400)),
        "framed": draw.normal(128, 6, (64, 64)),
    }[kind]
    image = Image.fromarray((levels + draw.normal(0, 2, (64, 64))).astype(np.uint8))
    if kind == "framed":
        ImageDraw.Draw(image).rectangle((0, 0, 63, 63), outline=0, width=4)
    return image


@pytest.mark.parametrize("kind", ["flat", "slope", "blob", "framed"])
def test_unrelated_plain_images_are_not_copies(kind, tmp_path):
    draw = np.random.default_rng(3)
    files = [tmp_path / f"{row}.png" for row in range(30)]
    for file in files:
        scanned.write(file, plain(kind, draw))
    assert sets_of(files).tolist() == list(range(30))


def test_the_pairs_compared_grow_only_with_the_images():
    alike = np.ones((2000, 8, 8)) + np.random.default_rng(0).normal(0, 0.01, (2000, 8, 8))
    assert 2000 <= len(copies.candidates(alike)[0]) <= 64 * 2000


def test_views_keep_the_outermost_pixels_and_the_header(tmp_path):
    pixels = np.pad(
        np.zeros((298, 198, 3), np.uint8), ((1, 1), (1, 1), (0, 0)), constant_values=255
    )
    scanned.write(tmp_path / "framed.png", pixels)
    lattice = Views([view_of(tmp_path / "framed.png")], np.zeros(1)).lattices[0, 0]
    assert np.array_equal(lattice > 128, np.pad(np.zeros((30, 30)), 1, constant_values=1))
    exif = Image.Exif()
    exif.update({271: "Acme", 272: "X1", 274: 6})
    scanned.write(tmp_path / "turned.jpg", pixels, quality=63, exif=exif)
    header = view_of(tmp_path / "turned.jpg").header
    assert (header.width, header.height, header.camera) == (300, 200, "Acme X1")
    assert jpeg_quality(header.tables[0]) == "63"
    assert jpeg_quality((99, *header.tables[0][1:])).startswith("near 6")


@pytest.mark.parametrize("shape", [(1, 1), (28, 28), (5, 400), (33, 47)])
def test_deep_grey_of_any_size_is_viewed_at_its_level(shape, tmp_path):
    scanned.write(tmp_path / "deep.png", np.full(shape, 32768, np.uint16))
    views = Views([view_of(tmp_path / "deep.png")], np.zeros(1))
    for planes in (views.thumbnails, views.lattices, views.patches):
        assert planes[0] == pytest.approx(128, abs=0.01)
