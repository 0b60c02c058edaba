import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from scipy.interpolate import RBFInterpolator
from skimage import data as pictures
from skimage import feature, filters

from cuecheck.cues.texture import edge_generator, edge_maps, edits

SEEDS, SIDES = st.integers(0, 2**31), st.integers(8, 70)


def noise(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).random(shape)).float()


@pytest.mark.parametrize(
    ("floor", "low", "high"), [(0.3, 0.2, 0.3), (0.2, 0.1, 0.2), (0, 0.1, 0.4)]
)
def test_robust_canny_is_scikit_images_with_raised_thresholds(monkeypatch, floor, low, high):
    photos = np.stack([pictures.camera()[:450:3, ::4], pictures.coins()[::2, ::3][:150]]) / 255
    images = torch.from_numpy(photos).float()[:, None]
    theirs = np.stack([feature.canny(p, 1, max(low, floor), max(high, floor)) for p in photos])

    def differing():
        ours = edge_maps.robust_canny(images, floor, low, high)[:, 0].numpy()
        return ((ours > 0.5) != theirs).sum()

    assert theirs.sum() > 1000
    assert differing() <= 0.03 * theirs.sum()  # on the ramps, and at the ends of long chains
    monkeypatch.setattr(edge_maps, "_RAMP", 1e-7)
    monkeypatch.setattr(edge_maps, "_LONGEST_CHAIN", 150)
    assert differing() <= 4  # ties, in single precision


@given(SEEDS, SIDES, SIDES, st.floats(0.5, 4))
def test_the_blur_is_scipys_over_what_lies_inside(seed, height, width, sigma):
    image = noise(seed, height, width)
    total, weight = (
        ndimage.gaussian_filter(x.numpy(), sigma, mode="constant")
        for x in (image, torch.ones_like(image))
    )
    ours = edits.blurred(image[None, None], sigma)[0, 0]
    np.testing.assert_allclose(ours, total / weight, atol=3e-4)


@given(SEEDS, SIDES, SIDES)
def test_hysteresis_keeps_the_pieces_that_hold_a_strong_pixel(seed, height, width):
    levels = noise(seed, 3, 1, height, width)
    levels[1].clamp_(max=0.9)  # an image with nothing strong, between two that have
    ours = edits.hysteresis(levels > 0.6, levels > 0.97)
    traceable = edge_maps.hysteresis((levels > 0.6).float(), (levels > 0.97).float())
    assert (traceable <= ours).all()
    assert traceable.sum() >= 0.95 * ours.sum()  # it follows a chain only so far
    for level, found in zip(levels[:, 0].numpy(), ours[:, 0].numpy(), strict=True):
        pieces, _ = ndimage.label(level > 0.6, np.ones((3, 3)))
        assert np.array_equal(found, np.isin(pieces, pieces[level > 0.97]))


def test_hysteresis_follows_a_winding_chain_to_its_end():
    weak = torch.zeros(1, 1, 21, 21, dtype=torch.bool)
    weak[..., ::2, :] = weak[..., 1::4, -1] = weak[..., 3::4, 0] = True
    strong = torch.zeros_like(weak)
    strong[..., 0, 0] = True
    assert torch.equal(edits.hysteresis(weak, strong), weak)


def test_sobel_is_scikit_images_unnormalised():
    image = noise(0, 12, 17)
    for ours, theirs in zip(
        edits.sobel(image[None, None]), (filters.sobel_v, filters.sobel_h), strict=True
    ):
        np.testing.assert_allclose(ours[0, 0], 4 * theirs(image.numpy()), atol=1e-5)


def test_self_information_is_its_definition_patch_by_patch():
    images = noise(0, 2, 1, 9, 13) * torch.tensor([1, 0.1]).view(2, 1, 1, 1)
    around = [(y, x) for y in range(-3, 4) for x in range(-3, 4) if 0 < y * y + x * x <= 9]
    for image, ours in zip(images[:, 0], edge_maps.self_information(images)[:, 0], strict=True):
        patches = np.lib.stride_tricks.sliding_window_view(np.pad(image, 4, "edge"), (3, 3))
        distances = np.zeros((9, 13, len(around)))
        for y, x, number in np.ndindex(distances.shape):
            dy, dx = around[number]
            gap = patches[y + 3, x + 3] - patches[y + 3 + dy, x + 3 + dx]
            distances[y, x, number] = (gap**2).sum()
        distances /= distances[..., [offset > (0, 0) for offset in around]].mean()
        np.testing.assert_allclose(ours, -np.log(np.exp(-distances / 2).mean(2)), atol=1e-5)


@given(st.floats(0, 1, width=32), SIDES, SIDES)
def test_a_flat_image_has_no_edges(level, height, width):
    assert not edge_maps.edge_map(torch.full((2, 1, height, width), level)).any()


def test_the_edge_map_joins_both_kinds_whatever_the_batch():
    images = edits.blurred(noise(0, 5, 1, 20, 27), 0.6)
    canny, informative = edge_maps.robust_canny(images), edge_maps.informative_pixels(images)
    assert (canny - informative).min() == -1
    assert (canny - informative).max() == 1
    apart = torch.cat([edge_maps.edge_map(part) for part in images.split(2)])
    torch.testing.assert_close(apart, (canny + informative) / 2, atol=1e-3, rtol=0)
    assert torch.equal(edge_maps.edge_map(images, informative=False), canny)


@pytest.mark.parametrize("marked", [edge_maps.robust_canny, edge_maps.informative_pixels])
def test_the_surrogate_gradient_leads_to_more_or_fewer_edges_in_a_chosen_half(marked):
    images = edits.blurred(noise(0, 4, 1, 24, 24), 0.6).requires_grad_()
    before = marked(images)[..., :12].sum()
    step = 0.03 * torch.autograd.grad(before, images)[0].sign()
    assert marked(images + step)[..., :12].sum() > 1.1 * before
    assert marked(images - step)[..., :12].sum() < 0.9 * before


def scipys_places(seed, strength, grid, height, width):
    """Where each pixel is read from, as [2, H, W] rows and columns."""
    moved = edge_generator.moved_corners(torch.tensor([seed]), grid, strength)[0]
    pixels = np.stack(np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height)), 2)
    x, y = RBFInterpolator(moved.numpy(), edge_generator.corners(grid).numpy())(
        pixels.reshape(-1, 2)
    ).T
    return np.stack([(y + 1) * (height - 1), (x + 1) * (width - 1)]).reshape(2, height, width) / 2


@given(SEEDS, st.integers(8, 64), st.integers(8, 64), st.integers(1, 4), st.floats(0.01, 0.1))
def test_the_deformation_is_scipys_spline_and_sampling(seed, height, width, grid, strength):
    images = noise(seed, 2, 1, height, width)
    spline = edge_generator.ThinPlateSpline(images, torch.tensor([5, seed]), strength, grid)
    places = scipys_places(seed, strength, grid, height, width)
    for outside, mode in (("zeros", "grid-constant"), ("border", "nearest")):
        theirs = ndimage.map_coordinates(images[1, 0].numpy(), places, order=1, mode=mode)
        np.testing.assert_allclose(spline(images, outside)[1, 0], theirs, atol=1e-3)


@pytest.mark.parametrize(("height", "width"), [(224, 224), (40, 150), (97, 64)])
def test_on_large_images_the_spline_is_within_a_fraction_of_a_pixel(height, width):
    for seed in range(3):
        moved = edge_generator.moved_corners(torch.tensor([seed]), 4, 0.1)
        places = edge_generator.sources(
            moved, edge_generator.corners(4), torch.zeros(1, 1, height, width)
        )[0]
        ours = ((places + 1) * torch.tensor([width - 1, height - 1]) / 2).flip(2).movedim(2, 0)
        errors = np.abs(ours.numpy() - scipys_places(seed, 0.1, 4, height, width))
        assert errors.max() < 0.25
        assert errors.mean() < 0.002


@given(SEEDS, SIDES, SIDES)
def test_no_strength_is_the_identity_and_little_is_near_it(seed, height, width):
    images, seeds = noise(seed, 1, 3, height, width), torch.tensor([seed])
    assert torch.equal(edge_generator.ThinPlateSpline(images, seeds, 0)(images), images)
    torch.testing.assert_close(
        edge_generator.ThinPlateSpline(images, seeds, 1e-9)(images), images, atol=1e-4, rtol=0
    )


def test_corners_move_by_independent_gaussian_noise():
    moves = (
        edge_generator.moved_corners(torch.arange(400), 4, 0.1) - edge_generator.corners(4)
    ).flatten(1) / 0.1
    assert stats.kstest(moves.flatten(), "norm").pvalue > 0.01
    assert (moves.T.corrcoef() - torch.eye(50)).abs().max() < 0.25
