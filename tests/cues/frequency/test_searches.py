import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from cuecheck import InputError
from cuecheck.cues.frequency import hfss
from cuecheck.cues.frequency.gradient import ClassProblem, gradient_search, surrogate_search
from cuecheck.cues.frequency.hfss import single_search
from cuecheck.cues.frequency.task import FrequencyGrid, Goal, SearchTask
from cuecheck.edits.spectrum import gain_of, read_masks

import helpers

STRIPE_BIN = (2, 16 + helpers.STRIPE[0], 16 + helpers.STRIPE[1])
GRID = FrequencyGrid((32, 32))


def task(classes=(0, 1, 2), **options):
    data = helpers.striped_images(6)
    return SearchTask(helpers.stripe_model(), data, classes, helpers.quiet_run(**options))


def candidates(cells, count, parent=None):
    parent = torch.ones(GRID.pairs, dtype=torch.bool) if parent is None else parent
    return hfss.draw_candidates(GRID, cells, parent[None], count, torch.Generator().manual_seed(0))


def test_first_stage_candidates_are_the_papers():
    drawn = candidates(4, 3000)
    aligned, shifted = GRID.mask(drawn[0::3]), GRID.mask(drawn[1::3])
    assert len(aligned.unique(dim=0)) == 70  # 4 of the 8 patches in the top half
    assert (aligned[:, 1:16:8, ::8].sum((1, 2)) == 4).all()
    assert (shifted[:, [1, 4, 12]][:, :, [0, 4, 12, 20, 28]].sum((1, 2)) == 9).all()  # of 15
    assert aligned[:, 16, 16].float().mean() == pytest.approx(0.5, abs=0.06)  # DC is reached
    assert GRID.mask(candidates(16, 600)[2::3]).float().mean() == pytest.approx(0.51, abs=0.015)


def test_children_stay_inside_their_parent_and_fill_the_budget_exactly():
    parent = GRID.radius < 0.5
    for cells in (8, 32):
        drawn = candidates(cells, 10, parent)
        assert len(drawn) == 10
        assert not (drawn & ~parent).any()
    assert (candidates(32, 4).sum(1) == 308).all()  # 60% of 514 pairs


def test_named_budgets():
    assert 300 * sum(hfss.stage_budgets("cf-2.3", 4)) == 600_000
    assert hfss.stage_budgets("CF-2.10", 6) == (10, 10, 25, 25, 25, 25)
    assert hfss.stage_budgets("ImageNet", 6) == (500, 500, 500, 1000, 1000, 2000)
    assert hfss.stage_budgets("5, 7", 4) == (5, 7)
    for budget in ("CF-3", "1,2,3,4,5", "0"):
        with pytest.raises(InputError, match=r"frequency\.budget"):
            hfss.stage_budgets(budget, 4)


def test_hfss_tracks_the_true_cross_entropy_of_its_best_mask(monkeypatch):
    monkeypatch.setattr(hfss, "_BLOCK_PIXELS", 7 * 1024)  # blocks that cut across classes
    search = task()
    found = hfss.hfss_search(search, (4, 12, 5, 5))
    assert found.curve.shape == (3, 26)
    assert (found.curve[:, 4:16].diff() <= 0).all()
    for label, mask in enumerate(found.masks):
        images = search.fourier.filtered(search.spectra(search.rows_of(label)), gain_of(mask))
        loss = functional.cross_entropy(search.model(images), torch.full((6,), label))
        assert found.curve[label, -1].item() == pytest.approx(loss.item(), abs=1e-4)


def test_hfss_scores_a_repeated_candidate_once():
    search = task()
    with search.run.meter() as cost:
        hfss.hfss_search(search, (600,))
    assert cost.forward_images <= (70 + 400) * 18


def test_single_removal_ranks_the_stripe_first():
    found = single_search(task(), coverage=2 / 1024, side=1)
    assert found.masks[2].sum() == 2
    assert found.masks[STRIPE_BIN]


@pytest.mark.parametrize("search", [gradient_search, surrogate_search])
def test_a_search_finds_the_stripe_with_no_hint_from_the_images(search, monkeypatch):
    monkeypatch.setattr(ClassProblem, "prior", lambda self: -2 * self.task.grid.radius)
    found = search(task(classes=(2,)), Goal(0.13), steps=160)
    assert not GRID.low_pass(0.13)[STRIPE_BIN[1:]]
    assert found.masks[0][STRIPE_BIN[1:]]
    assert all(
        (inner <= outer).all() for outer, inner in zip(found.stages, found.stages[1:], strict=False)
    )


@pytest.mark.parametrize("search", [gradient_search, surrogate_search])
def test_a_classs_search_depends_on_the_seed_and_not_on_other_classes(search):
    def curve(classes, **options):
        return search(task(classes, **options), Goal(0.13), 8).curve[0]

    torch.testing.assert_close(curve((0,), batch_size=3), curve((0, 1, 2)), atol=1e-3, rtol=0)
    assert not torch.equal(curve((0,)), curve((0,), seed=1))


LOPSIDED = np.triu(np.ones((32, 32)))


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("entry", [LOPSIDED.tolist(), LOPSIDED, [LOPSIDED, 1 - LOPSIDED]])
def test_the_authors_files_are_read_unchanged(entry, protocol):
    Path("m.pkl").write_bytes(pickle.dumps({0: 1 - LOPSIDED, np.int64(1): entry}, protocol))
    assert read_masks(Path("m.pkl"), {1: "b"}, (32, 32)).tolist() == [LOPSIDED.tolist()]


class Mkdir:
    def __reduce__(self):
        return Path.mkdir, (Path("ran"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({0: Mkdir()}, "asks to run"),
        ([LOPSIDED], "holds a list"),
        ({1: LOPSIDED}, "no mask for 'a'"),
        ({0: np.ones((224, 224))}, r"shape \(224, 224\)"),
        ({0: LOPSIDED / 2}, "not all 0 and 1"),
    ],
)
def test_a_bad_mask_file_is_refused(content, message):
    Path("m.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(InputError, match=f"m.pkl.*{message}"):
        read_masks(Path("m.pkl"), {0: "a"}, (32, 32))
    assert not Path("ran").exists()
