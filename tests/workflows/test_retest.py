"""Testing a cue again on other models."""

import numpy as np
import pytest
from PIL import Image
from torch.nn import functional

import cuecheck
from cuecheck.core.table import Table
from cuecheck.cues.border.probe import SwapBorder
from cuecheck.edits.base import Together
from cuecheck.engine.run import Run
from cuecheck.probing import donors
from cuecheck.probing.probe import Cause, Equaliser, Found
from cuecheck.stats.retests import distances, shift_change
from cuecheck.workflows.audit import examine
from cuecheck.workflows.mitigation.retest import (
    equalised_accuracy,
    pull,
    retest,
    roles_of,
    shift,
)
from cuecheck.workflows.request import Request

import photos


def test_a_cue_moves_the_model_that_reads_it_at_any_scale_or_size():
    run, data, reader = Run(quiet=True, cache=False), photos.images("frame"), photos.Reader("frame")
    (found,) = examine(photos.model("frame"), data, Request(["border"]), run).shortcuts
    few = data.table["id"][::9]

    def table(function, size=photos.SIDE):
        return retest(found, cuecheck.Classifier(function, photos.CLASSES, size=size), run, few)

    reliant, twin = table(reader), table(photos.Reader())
    assert reliant["id"].tolist() == few.tolist()
    assert shift(reliant).low > 0.1 > abs(shift(twin).value)
    assert shift_change([twin], [reliant]).high < -0.1
    assert pull(reliant).value > 0.2 > abs(pull(twin).value)
    assert equalised_accuracy(twin).value > equalised_accuracy(reliant).value
    assert shift(table(lambda x: reader(x) * 3)).value == pytest.approx(
        shift(reliant).value, abs=0.05
    )


def test_a_model_of_another_size_gets_the_edit_as_it_was_found(tmp_path):
    run, spec, source = Run(quiet=True, cache=False), photos.model().spec, photos.images("frame")
    for row in range(0, 180, 15):
        (folder := tmp_path / photos.CLASSES[row // 60]).mkdir(exist_ok=True)
        pixels = (source.load([row], spec).images[0].permute(1, 2, 0) * 255).byte().numpy()
        Image.fromarray(pixels).save(folder / f"{row}.png")
    data, _ = donors.checked(cuecheck.load_images(tmp_path), run)
    edit, reader = SwapBorder(donors.pair(data, None, spec, run).random), photos.Reader("frame")
    found = Found(
        "border", Cause("relies", labels=[1], equaliser=Equaliser(edit, data)), data, spec
    )
    larger = cuecheck.Classifier(
        lambda x: reader(functional.avg_pool2d(x, 2)), photos.CLASSES, size=2 * photos.SIDE
    )
    same, resized = (retest(found, model, run) for model in (photos.model("frame"), larger))
    assert shift(resized).value == pytest.approx(shift(same).value, abs=0.05)
    assert shift(resized).value > 0.1


@pytest.mark.parametrize(
    ("labels", "edited", "signs"),
    [
        ([1], (0, 2), [1, 0, 1]),  # a mark or a blur for the other images
        ([1], (1,), [0, -1, 0]),  # a concept that is covered, or a sharp class that is blurred
        ([1, 2], (0, 1, 2), [0, -1, -1]),  # a filter
        ([], (0, 1, 2), [-1, -1, -1]),
    ],
)
def test_an_edit_is_read_in_the_direction_that_it_works(labels, edited, signs):
    data = photos.images("frame")
    hosts = data.select(np.isin(data.table["label"], edited))
    cause = Cause("relies", labels=labels, equaliser=Equaliser(Together((), ()), hosts))
    assert roles_of(Found("any", cause, data)).sign.tolist() == np.repeat(signs, 60).tolist()


def test_a_swap_is_read_towards_the_class_of_each_donor():
    data, spec = photos.images("frame"), photos.model().spec
    lending = donors.pair(data, None, spec, Run(quiet=True, cache=False)).random
    cause = Cause("relies", equaliser=Equaliser(SwapBorder(lending), data))
    roles, lent = roles_of(Found("any", cause, data)), lending.labels(data.table["id"])
    assert roles.target.tolist() == lent.tolist()
    assert roles.sign.tolist() == (lent != data.table["label"]).astype(int).tolist()


def test_on_twenty_images_a_real_fall_is_seen_and_a_false_one_is_not():
    draw, own = np.random.default_rng(0), np.arange(20) < 10

    def table(moves):
        odds = 4.0 * own + draw.normal(0, 1.5, 20)
        columns = {"unit": np.arange(20), "sign": 1 * ~own, "distance": distances(odds, own)}
        return Table({**columns, "clean_odds": odds, "edited_odds": odds + moves})

    def falls(left):
        moves = draw.normal(2, 1, 20)
        return shift_change([table(left * moves)], [table(moves)]).high < 0

    assert np.mean([falls(0.1) for _ in range(200)]) > 0.9
    assert np.mean([falls(1.0) for _ in range(200)]) < 0.04
