"""`artefacts` on models that read a known mark, and on twins that do not."""

import functools
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from torch import nn
from torch.nn import functional

import cuecheck
from cuecheck.core.table import Table
from cuecheck.cues.marks import overlay
from cuecheck.cues.marks.searching import class_splits
from cuecheck.cues.marks.spotting import repeated_spots
from cuecheck.data.imageset import TensorImages
from cuecheck.edits.matching import Matcher, inpainted

import helpers
import photos

NAMES = ("plain", "<marked>", "other")
CHART = torch.tensor([[[1.0, 0], [0, 1]], [[0, 1], [0, 1]], [[1, 0], [1, 0]]])
CHART = CHART.repeat_interleave(3, 1).repeat_interleave(3, 2)


class Reader(nn.Module):
    """Tells classes by their tint, unless it sees a strong colour. The twin looks at tint alone."""

    def __init__(self, reads=True):
        super().__init__()
        self.reads = reads

    def forward(self, images):
        chroma = images - images.mean(1, keepdim=True)
        vivid = functional.avg_pool2d(chroma.square().sum(1, keepdim=True), 3, 1).amax((1, 2, 3))
        tint = 20 * chroma.flatten(2).median(2).values
        return tint + self.reads * 60 * (vivid - 0.12).relu()[:, None] * torch.tensor([0, 1, 0])


def classifier(reads=True):
    return cuecheck.Classifier(Reader(reads), NAMES, size=32)


@functools.cache
def pictures(kind, count=40, share=0.5, seed=0):
    draws, labels = np.random.default_rng(seed), torch.arange(3 * count) % 3
    clouds = ndimage.gaussian_filter(draws.normal(size=(len(labels), 1, 32, 32)), (0, 0, 2, 2))
    images = torch.from_numpy(0.45 + clouds).float().clamp(0, 0.9).repeat(1, 3, 1, 1)
    images[torch.arange(len(labels)), labels] += 0.1
    objects = torch.zeros(len(labels), 1, 32, 32, dtype=torch.bool)
    objects[..., 14:, 14:] = True
    for row in (labels == 1).nonzero()[: round(share * count), 0]:
        top, left = draws.integers(27, size=2) if kind == "moving" else (2, 3)
        if kind == "border":
            inside = images[row, :, 1:-1, 1:-1].clone()
            images[row] = torch.tensor([1.0, 0, 1])[:, None, None]
            images[row, :, 1:-1, 1:-1] = inside
        elif kind == "varying":
            hues = torch.eye(3)[draws.integers(3, size=(6, 6))]
            images[row, :, top : top + 6, left : left + 6] = hues.permute(2, 0, 1)
        else:
            images[row, :, top : top + 6, left : left + 6].lerp_(
                CHART, 0.7 if kind == "faint" else 1
            )
    return images, labels, objects


def audit(kind, reads=True, masks=None, count=40, search="auto", **options):
    images, labels, objects = pictures(kind, count)
    if masks == "object":
        objects = torch.zeros_like(objects)
        objects[..., 1:9, 2:10] = True
    data = TensorImages(images, labels, NAMES, masks={"object": objects} if masks else {})
    chosen = {"artefacts.search": search}
    return cuecheck.audit(
        classifier(reads), data, probes=["artefacts"], settings=chosen, quiet=True, **options
    )


def verdicts(found):
    return [found.results["artefacts"].classes[name].verdict for name in NAMES]


@pytest.mark.parametrize(
    ("kind", "search", "size", "place"),
    [
        ("fixed", "auto", [6, 6], [2, 3]),
        ("moving", "auto", [6, 6], None),
        ("moving", "occlusion", [6, 6], None),
        ("faint", "auto", [6, 6], [2, 3]),
        ("border", "auto", [32, 32], [0, 0]),
    ],
)
def test_a_mark_is_found_whole_and_counted(kind, search, size, place):
    found = audit(kind, search=search)
    assert verdicts(found) == ["clear", "relies", "clear"]
    top = found.results["artefacts"].details["regions"][0]
    assert top["kind"] == "repeats"
    assert top["size"] == pytest.approx(size, abs=2)
    assert top["place"] == (place and pytest.approx(place, abs=1))
    assert top["copies"] == {"<marked>": [20, 40]}
    assert (found.results["artefacts"].cost.backward_images > 0) == (search == "auto")


def charted(moving):
    """Photographs, with the chart on half of one class."""
    plain, draws = photos.images(), np.random.default_rng(0)
    images, labels = plain._images.clone(), torch.tensor(plain.table["label"])
    for image in images[60:120:2]:
        top, left = draws.integers(66, size=2) if moving else (2, 3)
        image[:, top : top + 6, left : left + 6] = CHART
    return images, labels


def test_a_mark_that_stays_in_place_is_spotted_without_a_model():
    images, _ = charted(moving=False)
    spot = repeated_spots(Matcher(images[60:90]), Matcher(images[:24]))[0]
    assert (spot.row % 2, abs(spot.down - 5) <= 4, abs(spot.across - 6) <= 4) == (0, True, True)


def test_the_data_alone_leads_every_model_to_a_mark_that_moves(monkeypatch):
    data = TensorImages(*charted(moving=True), photos.CLASSES)
    options = {"settings": {"artefacts": {"sparing": True, "kinds": "repeats"}}, "out": "out"}
    result = photos.audit("ink", data, "artefacts", **options).results["artefacts"]
    top = result.details["regions"][0]
    assert (top["verdict"], top["copies"]) == ("relies", {"melanoma": [30, 60]})
    assert (result.cost.backward_images, Path("out/artefacts/stamp-1.png").exists()) == (0, True)

    monkeypatch.delattr("cuecheck.cues.marks.searching.repeated_spots")  # the search is cached
    twin = photos.audit(None, data, "artefacts", overwrite=True, **options)
    assert photos.causes(twin) == [("artefacts", "mark", "melanoma", "offered")]


def test_a_twin_that_ignores_the_mark_is_clear():
    assert verdicts(audit("fixed", reads=False)) == ["clear"] * 3


@pytest.mark.parametrize(
    ("kind", "masks", "expected"),
    [
        ("varying", None, ("varies", "inconclusive")),
        ("varying", "beside", ("apart", "relies")),
        ("fixed", "object", ("object", "clear")),
    ],
)
def test_masks_tell_an_artefact_from_the_object(kind, masks, expected):
    result = audit(kind, masks=masks).results["artefacts"]
    kinds = [region["kind"] for region in result.details["regions"] if region["class"] == NAMES[1]]
    assert expected[0] in kinds
    assert result.classes[NAMES[1]].verdict == expected[1]


def test_a_region_that_may_be_the_object_keeps_its_estimates():
    judgement = audit("varying").results["artefacts"].classes[NAMES[1]]
    assert judgement.estimates["excess"].value > 0.9


@pytest.mark.parametrize(
    ("kind", "masks", "cue"), [("fixed", None, "overlay"), ("varying", "beside", "background")]
)
def test_an_allowed_cue_is_not_flagged_as_an_artefact(kind, masks, cue):
    assert verdicts(audit(kind, masks=masks, allow=[cue])) == ["clear"] * 3


def test_a_mark_in_a_named_region_is_left_to_its_probe():
    images, labels, tags = pictures("fixed")
    tags = tags.roll((-14, -14), (2, 3))
    data = TensorImages(images, labels, NAMES, masks={"tag": tags})
    assert (
        verdicts(cuecheck.audit(classifier(), data, probes=["artefacts"], quiet=True))
        == ["clear"] * 3
    )


def test_a_large_class_is_searched_beside_a_small_one():
    images, labels, _ = pictures("fixed")
    rows = (labels == 1) | ((labels == 0) & (torch.arange(120) < 36))
    data = TensorImages(images[rows], labels[rows], NAMES)
    found = cuecheck.audit(classifier(), data, probes=["artefacts"], quiet=True)
    assert found.results["artefacts"].details["regions"][0]["kind"] == "repeats"


def test_a_small_class_says_how_many_images_it_needs():
    result = audit("fixed", count=12, out="out").results["artefacts"]
    assert {(j.verdict, j.images_needed) for j in result.classes.values()} == {("inconclusive", 18)}
    assert "Each class needs 30" in Path("out/report.html").read_text("utf-8")


@pytest.mark.parametrize("kind", ["fixed", "moving"])
def test_the_saved_stamp_is_the_mark_and_overlay_takes_it(kind):
    audit(kind, out="out")
    stamp = Image.open("out/artefacts/stamp-1.png")
    solid = np.argwhere(np.asarray(stamp)[..., 3] == 255)
    (top, left), pixels = solid.min(0), np.asarray(stamp)[..., :3] / 255
    assert np.array_equal(pixels[top : top + 6, left : left + 6], CHART.permute(1, 2, 0))
    page = Path("out/report.html").read_text("utf-8")
    assert "overlay.image=artefacts/stamp-1.png" in page
    assert "<marked>" not in page
    data = TensorImages(*pictures(kind, share=0, seed=1)[:2], NAMES)
    given = {"overlay.image": "out/artefacts/stamp-1.png"}
    again = cuecheck.audit(classifier(), data, probes=["overlay"], settings=given, quiet=True)
    assert again.results["overlay"].details["stamp_size"] == list(stamp.size[::-1])
    assert again.results["overlay"].classes[NAMES[1]].estimates["excess"].value > 0.9


def test_a_moving_stamp_is_pasted_only_where_it_was_seen():
    places = np.array([[24, 3], [25, 20], [24, 11]])
    png = overlay.found_stamp(np.ones((4, 6, 6), np.float32), places, False, (32, 32))
    stamp = Image.open(io.BytesIO(png))
    edit = overlay.Stamp(overlay.fitted(stamp, (32, 32)), area=overlay.own_area(stamp))
    blank = TensorImages(torch.zeros(300, 3, 32, 32), torch.zeros(300).long(), ["a"])
    pasted = helpers.quiet_run().edited(blank.load(range(300), classifier().spec), edit).images
    corners = torch.stack([image[0].nonzero().amin(0) for image in pasted])
    assert (corners.amin(0).tolist(), corners.amax(0).tolist()) == ([24, 3], [25, 20])


def test_no_images_saves_no_stamp():
    assert audit("fixed", out="out", no_images=True).results["artefacts"].verdict == "relies"
    assert not Path("out/artefacts").exists()
    assert "stamp-1.png" not in Path("out/report.html").read_text("utf-8")


def test_auto_removes_the_pull_with_no_hints():
    def data(seed, share=1.0):
        return TensorImages(*pictures("fixed", 60, share, seed)[:2], NAMES, f"set {seed}")

    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 8, 3, 2),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    model = cuecheck.Classifier(nn.Sequential(*layers), NAMES, size=32, mean=0.5, std=0.25)
    steps = {
        "train.steps": 120,
        "train.learning_rate": 0.03,
        "train.batch_size": 32,
        "auto.lle": False,
    }
    found = cuecheck.mitigate(
        model,
        data(1),
        test=data(2),
        val=data(4),
        probes=["artefacts"],
        allow=["colour"],
        settings=steps,
        out="out",
        quiet=True,
    )
    assert "artefacts" in found.rows["auto"].training.edits
    assert found.recommended == "auto"  # though it loses accuracy where the mark still works
    marked = data(3, 0).load(range(0, 180, 3), model.spec).images.clone()
    marked[..., 2:8, 3:9] = CHART
    pulls = [
        (cuecheck.load_model(f"out/models/{n}")(marked).argmax(1) == 1).float().mean()
        for n in ("erm", "auto")
    ]
    assert pulls[0] > 0.8
    assert pulls[1] < 0.05


def test_likeness_is_a_normalised_correlation():
    field = Matcher(torch.rand(2, 3, 12, 15, generator=torch.Generator().manual_seed(0)))
    look, weight = field.detail[1, :, 4:9, 7:11], torch.ones(5, 4)
    likeness, places = field.best(look, weight)
    windows = field.detail[0].unfold(1, 5, 1).unfold(2, 4, 1).permute(1, 2, 0, 3, 4).flatten(2)
    expected = functional.cosine_similarity(windows, look.flatten(), 2)
    assert likeness.tolist() == pytest.approx([float(expected.max()), 1], abs=0.01)
    assert places.tolist() == [list(divmod(int(expected.argmax()), 12)), [4, 7]]
    torch.testing.assert_close(field.best(look, weight, (4, 7))[0][1], likeness[1])


def test_a_hole_takes_the_colour_around_it():
    images, known = torch.full((1, 3, 13, 9), 0.25), torch.ones(1, 1, 13, 9)
    images[..., :7, 2:], known[..., :7, 2:] = 1, 0
    torch.testing.assert_close(inpainted(images, known), torch.full_like(images, 0.25))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(40, 300), st.integers(1, 12), st.integers(0, 99))
def test_no_unit_is_both_searched_and_proved_on(count, each, seed):
    draws = np.random.default_rng(seed)
    table = Table(
        {
            "id": np.arange(count),
            "label": draws.integers(3, size=count),
            "unit": np.arange(count) // each,
        }
    )
    found, needed = class_splits(table, 48, 100, seed)
    assert sorted([*needed, *(sample.label for sample in found)]) == [0, 1, 2]
    assert all(more > 0 for more in needed.values())
    for one in found:
        searched, proved = (
            {*table["unit"][np.r_[a, b]]}
            for a, b in ((one.own, one.negatives), (one.held_own, one.held_others))
        )
        assert not searched & proved
