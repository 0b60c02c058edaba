import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cuecheck.cues.frequency.gradient import soft_top
from cuecheck.cues.frequency.outcomes import complement
from cuecheck.cues.frequency.scan import adcs
from cuecheck.cues.frequency.task import FrequencyGrid, stage_grids
from cuecheck.edits.spectrum import Fourier, gain_of

shapes = st.tuples(st.integers(28, 45), st.integers(28, 45))


def papers_filter(normalised, mask):
    centred = np.fft.fftshift(np.fft.fft2(normalised), axes=(-2, -1))
    return np.fft.ifft2(np.fft.ifftshift(centred * mask, axes=(-2, -1)))


@given(shapes, st.integers(0, 99))
def test_filtering_equals_the_papers_for_any_mask(shape, seed):
    random = np.random.default_rng(seed)
    images, mask = random.random((2, 3, *shape), np.float32), random.random(shape) < 0.4
    mean, std = np.array([0.4, 0.5, 0.6])[:, None, None], 0.2
    fourier = Fourier(shape, (0.4, 0.5, 0.6))
    ours = fourier.filtered(fourier.spectra(torch.tensor(images)), gain_of(torch.tensor(mask)))
    expected = papers_filter((images - mean) / std, mask).real
    np.testing.assert_allclose((ours.numpy() - mean) / std, expected, atol=1e-4)


@given(shapes, st.floats(0.01, 0.9))
def test_masks_of_pairs_are_symmetric_and_of_the_size_asked(shape, coverage):
    grid = FrequencyGrid(shape)
    pairs = grid.top(torch.rand(grid.pairs, generator=torch.Generator().manual_seed(0)), coverage)
    mask = grid.mask(pairs)
    noise = np.random.default_rng(0).random(shape)
    assert np.abs(papers_filter(noise, mask.numpy()).imag).max() < 1e-12
    assert 0 <= round(coverage * mask.numel()) - mask.sum() <= 1
    assert torch.equal(gain_of(mask), grid.gain(pairs).float())


def test_low_pass_is_a_disc_on_zero_frequency():
    mask = FrequencyGrid((32, 32)).low_pass(5 / 1024)
    assert mask.nonzero().tolist() == [[15, 16], [16, 15], [16, 16], [16, 17], [17, 16]]
    assert complement(mask).sum() == 1024 - 4
    assert complement(mask)[16, 16]


def test_the_papers_grids_and_coverage():
    assert stage_grids(32) == (4, 8, 16, 32)
    assert stage_grids(64) == (4, 8, 16, 32, 64)
    assert stage_grids(128) == (4, 8, 16, 32, 64, 128)
    assert stage_grids(224) == (4, 8, 16, 28, 56, 112)
    assert FrequencyGrid((32, 32)).paper_coverage == pytest.approx(0.1296)


def test_the_soft_mask_keeps_its_budget_and_so_does_its_gradient():
    grid = FrequencyGrid((32, 32))
    scores = torch.randn(2, grid.pairs, generator=torch.Generator().manual_seed(0)).double()
    weights, nudge = torch.rand_like(scores), torch.randn_like(scores)
    mask = soft_top(grid, scores.requires_grad_(), 0.13, 0.5)
    assert grid.mask(mask).mean((1, 2)).tolist() == pytest.approx([0.13, 0.13], abs=1e-3)
    (gradient,) = torch.autograd.grad((mask * weights).sum(), scores)
    up, down = (
        (soft_top(grid, scores + s * nudge, 0.13, 0.5) * weights).sum() for s in (0.05, -0.05)
    )
    assert (gradient * nudge).sum().item() == pytest.approx((up - down).item() / 0.1, abs=0.15)
    assert gradient.sum(1).abs().max() < 1e-9  # raising every score alike changes nothing


@given(st.lists(st.lists(st.integers(0, 3), min_size=4, max_size=4), min_size=1, max_size=8))
def test_adcs_is_the_sum_of_signs(rows):
    means = np.array(rows, float)
    assert np.array_equal(adcs(means), np.sign(means[:, None] - means).sum(1))
