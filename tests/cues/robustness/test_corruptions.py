"""Common corruptions, against hand-worked values and the imagecorruptions library."""

import functools

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from cuecheck.core.errors import InputError
from cuecheck.cues.robustness.corruptions import (
    ALEXNET_ERROR,
    BENCHMARK,
    STAND_INS,
    VALIDATION,
    Corrupt,
    severity_scale,
)
from cuecheck.cues.robustness.optics import Sampler, scatter_sources
from cuecheck.data.batch import Batch

NAMES = BENCHMARK + VALIDATION
SEVERITIES = range(1, 6)
# The largest gap from the library, in levels.
DETERMINISTIC = {
    "defocus_blur": 1,
    "zoom_blur": 1,
    "gaussian_blur": 1,
    "brightness": 1,
    "contrast": 1,
    "saturate": 1,
    "pixelate": 0,
    "jpeg_compression": 0,
}
# Draws at each severity, then the tolerance of the mean shift in levels, and of RMS as a share.
FINE_GRAINED = {
    "gaussian_noise": (4, 0.5, 0.05),
    "shot_noise": (4, 0.5, 0.05),
    "impulse_noise": (4, 0.5, 0.05),
    "speckle_noise": (4, 0.5, 0.05),
    "glass_blur": (2, 0.5, 0.1),
    "elastic_transform": (4, 1.5, 0.15),
    "snow": (4, 2, 0.1),
    "spatter": (6, 2, 0.15),
}
# One draw settles the whole image, so these are compared over all severities together.
COARSE = {"fog": (12, 8, 0.1), "frost": (12, 12, 0.15)}


def corrupt(images, name, severity, seeds=None):
    ids = torch.arange(len(images))
    return Corrupt(name, severity)(Batch(ids, images, ids), ids if seeds is None else seeds).images


def levels(images):
    return (images * 255).round()


def flat(colour, shape=(224, 224)):
    return (torch.tensor(colour) / 255)[None, :, None, None].expand(1, 3, *shape)


@functools.cache
def drawn(count, shape):
    """Patches of colour under a fine grain, at 8-bit levels."""
    generator = torch.Generator().manual_seed(0)
    patches = torch.nn.functional.interpolate(
        torch.rand(count, 3, 9, 9, generator=generator), shape
    )
    return levels(0.8 * patches + 0.1 * torch.rand(count, 3, *shape, generator=generator)) / 255


def change(images, name, severity):
    return (corrupt(images, name, severity) - images).square().mean().sqrt().item()


def test_the_catalogue():
    assert (len(BENCHMARK), len(VALIDATION)) == (15, 4)
    assert tuple(ALEXNET_ERROR) == BENCHMARK
    assert sum(ALEXNET_ERROR.values()) / 15 == pytest.approx(0.7890, abs=1e-4)
    assert set(STAND_INS) == {"frost"}


def test_bad_settings_are_refused():
    with pytest.raises(InputError, match="Did you mean 'motion_blur'"):
        Corrupt("motion-blur", 1)
    for severity in (0, 6, 2.5, "3"):
        with pytest.raises(InputError, match="Use 1, 2, 3, 4 or 5"):
            Corrupt("fog", severity)
    with pytest.raises(ValueError, match="as many seeds"):
        corrupt(drawn(3, (32, 32)), "fog", 1, torch.arange(2))


@pytest.mark.parametrize(
    ("shape", "ending"),
    [
        ((28, 28), "CIFAR-10-C's milder constants."),
        ((32, 100), "CIFAR-10-C's milder constants."),
        ((64, 64), "CIFAR-10-C's milder constants, with lengths such as blur radii scaled by 2."),
        ((112, 112), "ImageNet-C's constants, with lengths such as blur radii scaled by 0.5."),
        ((300, 224), "ImageNet-C's constants."),
    ],
)
def test_the_shorter_side_picks_the_constants(shape, ending):
    assert severity_scale(shape).endswith(ending)


@pytest.mark.parametrize(
    ("name", "severity", "shape", "before", "after"),
    [
        ("brightness", 2, (224, 224), (102, 68, 34), (153, 102, 51)),
        ("brightness", 4, (32, 32), (102, 68, 34), (153, 102, 51)),
        ("brightness", 2, (224, 224), (0, 0, 0), (51, 51, 51)),
        ("brightness", 5, (224, 224), (204, 104, 0), (255, 130, 0)),
        ("saturate", 1, (224, 224), (200, 150, 100), (200, 185, 170)),
        ("saturate", 5, (224, 224), (200, 150, 100), (200, 100, 0)),
        ("saturate", 4, (224, 224), (200, 200, 200), (200, 180, 180)),
    ],
)
def test_colours_by_hand(name, severity, shape, before, after):
    assert torch.equal(corrupt(flat(before, shape), name, severity), flat(after, shape))


@pytest.mark.parametrize(("side", "dark", "light"), [(224, 60, 140), (32, 25, 175)])
def test_contrast_by_hand(side, dark, light):
    halves = torch.cat([flat([level] * 3, (side, side // 2)) for level in (0, 200)], 3)
    assert levels(corrupt(halves, "contrast", 1)).unique().tolist() == [dark, light]


def test_pixelate_by_hand():
    ramp = (torch.arange(224) % 8 * 4 / 255).expand(1, 3, 224, 224)
    assert levels(corrupt(ramp, "pixelate", 5))[0, 0, 0, :8].tolist() == [6] * 4 + [22] * 4


def test_defocus_spreads_a_point_over_a_disc():
    point = torch.zeros(1, 3, 224, 224)
    point[..., 100, 100] = 1
    blurred = levels(corrupt(point, "defocus_blur", 1))[0, 0]
    # 29 pixels lie within a radius of 3, and 255 / 29 rounds down to 8.
    assert blurred[blurred > 0].tolist() == [8] * 29


@pytest.mark.parametrize(
    ("name", "side", "spread"),
    [
        ("gaussian_noise", 224, 0.08),
        ("gaussian_noise", 32, 0.04),
        ("shot_noise", 224, (0.4 / 60) ** 0.5),
        ("shot_noise", 32, (0.4 / 500) ** 0.5),
        ("speckle_noise", 224, 0.4 * 0.15),
        ("speckle_noise", 32, 0.4 * 0.06),
    ],
)
def test_noise_has_its_stated_spread(name, side, spread):
    noisy = corrupt(flat([102] * 3, (side, 1000)), name, 1)
    assert noisy.std().item() == pytest.approx(spread, rel=0.01)
    assert noisy.mean().item() == pytest.approx(0.4, abs=1 / 255)


def test_impulses_are_half_black_and_half_white():
    values, counts = levels(corrupt(flat([102] * 3), "impulse_noise", 5)).unique(return_counts=True)
    assert values.tolist() == [0, 102, 255]
    assert (counts / counts.sum()).tolist() == pytest.approx([0.135, 0.73, 0.135], abs=0.004)


@pytest.mark.parametrize(("side", "sigma"), [(28, 1), (48, 1.5), (112, 3), (448, 12)])
def test_lengths_follow_the_side(side, sigma):
    images = drawn(1, (side, side + 5))
    expected = ndimage.gaussian_filter(images.numpy(), (0, 0, sigma, sigma), mode="nearest")
    assert np.abs(corrupt(images, "gaussian_blur", 5).numpy() - expected).max() <= 1 / 255


@pytest.mark.parametrize("reach", [1, 3])
def test_glass_moves_pixels_as_a_loop_would(reach):
    height, width = 17, 22
    inner = height - 2 * reach, width - 2 * reach
    moves = np.random.default_rng(0).integers(-reach, reach, (2, 2, *inner))
    expected = np.arange(2 * height * width).reshape(2, height, width)
    for image, row, column in reversed(list(np.ndindex(2, *inner))):
        down, across = moves[image, :, row, column]
        y, x = row + reach + 1, column + reach + 1
        expected[image, y, x] = expected[image, y + down, x + across]
    np.testing.assert_array_equal(scatter_sources(moves, reach), expected.ravel())


@pytest.mark.parametrize("name", NAMES)
def test_any_shape_gives_8_bit_images_and_touches_nothing(name):
    states = torch.get_rng_state(), np.random.get_state()[1:3]
    for shape in [(28, 28), (32, 32), (29, 75), (63, 50), (65, 91)]:
        images = torch.cat([drawn(1, shape), flat([0] * 3, shape), flat([255] * 3, shape)])
        before = images.clone()
        for severity in SEVERITIES:
            edited = corrupt(images, name, severity)
            assert (edited.shape, edited.dtype) == (images.shape, torch.float32)
            assert torch.equal(edited, levels(edited).clamp(0, 255) / 255)
            assert not torch.equal(edited[0], images[0])
        assert torch.equal(images, before)
    assert torch.equal(torch.get_rng_state(), states[0])
    np.testing.assert_equal(np.random.get_state()[1:3], states[1])


@pytest.mark.parametrize("shape", [(32, 32), (45, 37), (225, 251)])
@pytest.mark.parametrize("name", NAMES)
def test_batching_order_and_layout_change_nothing(name, shape):
    images, seeds = drawn(4, shape), torch.tensor([5, 2**63 - 1, 0, -3])
    whole = corrupt(images, name, 3, seeds)
    shuffled = images[[3, 0, 2]].contiguous(memory_format=torch.channels_last)
    assert torch.equal(corrupt(shuffled, name, 3, seeds[[3, 0, 2]]), whole[[3, 0, 2]])
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(corrupt(images[1:2].double(), name, 3, seeds[1:2]), whole[1:2])
    assert corrupt(images[:0], name, 3).shape == (0, 3, *shape)


@pytest.mark.parametrize("name", NAMES)
def test_the_seed_matters_only_to_random_corruptions(name):
    first, second = corrupt(drawn(1, (32, 32)).expand(2, -1, -1, -1), name, 4)
    assert torch.equal(first, second) == (name in DETERMINISTIC)


def test_names_and_severities_draw_apart():
    grey = flat([128] * 3)
    edits = [("gaussian_noise", 1), ("gaussian_noise", 2), ("speckle_noise", 1)]
    noises = torch.stack([corrupt(grey, *edit).flatten() for edit in edits])
    assert (noises.corrcoef() - torch.eye(3)).abs().max() < 0.02


# The benchmark's own constants leave some severities level or out of order.
RISING = {
    224: {
        "glass_blur": (1, 4, 5),
        "snow": (1, 2, 4, 5),
        "frost": (1, 5),
        "fog": (1, 5),
        "saturate": (3, 4, 5),
    },
    32: {
        "glass_blur": (3, 5),
        "motion_blur": (1, 2, 3, 5),
        "snow": (1, 2, 4, 5),
        "frost": (1, 2, 4),
        "elastic_transform": (5, 1),
        "pixelate": (1, 3, 5),
        "spatter": (1, 2, 3),
        "saturate": (3, 4, 5),
    },
}


@pytest.mark.parametrize("side", RISING)
@pytest.mark.parametrize("name", NAMES)
def test_higher_severities_change_more(name, side):
    images = drawn(64 if side == 32 else 8 if name in COARSE else 2, (side, side))
    changes = [change(images, name, step) for step in RISING[side].get(name, SEVERITIES)]
    assert (np.diff(changes) > 0).all(), changes


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("imagecorruptions")


@pytest.fixture(scope="module")
def photo():
    picture = Image.fromarray(pytest.importorskip("skimage.data").astronaut())
    return np.array(picture.resize((224, 224), Image.Resampling.BILINEAR))


def planes(pixels):
    return torch.from_numpy(np.array(pixels)).permute(0, 3, 1, 2).float()


def both(library, photo, name, severity, draws=1):
    """Our changes to the photo and the library's, in levels."""
    theirs = []
    for seed in range(severity * draws, (severity + 1) * draws):
        np.random.seed(seed)
        extra = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
        theirs.append(library.corrupt(photo, severity, name, **extra))
    clean = planes([photo] * draws)
    return levels(corrupt(clean / 255, name, severity)) - clean, planes(theirs) - clean


def moments(changes):
    """The mean, the mean square, and the power under 14 cycles and in each octave above."""
    power = sum(torch.fft.fft2(each, norm="forward").abs().square().mean(0) for each in changes)
    power[0, 0] = 0
    cycles = 224 * np.hypot(np.fft.fftfreq(224)[:, None], np.fft.fftfreq(224))
    octaves = np.bincount(np.digitize(cycles, [14, 28, 56]).ravel(), power.numpy().ravel())
    return np.array([changes.mean(), changes.square().mean(), *octaves / len(changes)])


def assert_alike(ours, theirs, shift, share):
    assert ours[0] == pytest.approx(theirs[0], abs=shift)
    np.testing.assert_allclose(np.sqrt(ours[1:]), np.sqrt(theirs[1:]), rtol=share)


def test_names_are_the_librarys(library):
    assert list(BENCHMARK) == library.get_corruption_names("common")
    assert list(VALIDATION) == library.get_corruption_names("validation")


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_deterministic_corruptions_match_the_library(library, photo, name):
    wide = np.concatenate([photo, photo[:, :37]], axis=1)
    for pixels, severity in [*((photo, severity) for severity in SEVERITIES), (wide, 3)]:
        ours, theirs = both(library, pixels, name, severity)
        assert (ours - theirs).abs().max() <= DETERMINISTIC[name]
        assert (ours - theirs).abs().mean() < 0.15


@pytest.mark.parametrize(("severity", "turn"), [(1, -0.9), (2, -0.3), (3, 0), (4, 0.5), (5, 1)])
def test_motion_blur_matches_the_library_at_one_angle(library, photo, monkeypatch, severity, turn):
    monkeypatch.setattr(np.random, "uniform", lambda low, high: high * turn)
    monkeypatch.setattr(Sampler, "uniform", lambda self: torch.tensor([turn], dtype=torch.float32))
    ours, theirs = both(library, photo, "motion_blur", severity)
    assert (ours - theirs).abs().max() <= 1


@pytest.mark.parametrize("name", FINE_GRAINED)
def test_random_corruptions_resemble_the_librarys(library, photo, name):
    draws, shift, share = FINE_GRAINED[name]
    for severity in SEVERITIES:
        assert_alike(*map(moments, both(library, photo, name, severity, draws)), shift, share)


@pytest.mark.parametrize("name", COARSE)
def test_fog_and_frost_resemble_the_librarys(library, photo, name):
    draws, shift, share = COARSE[name]
    pairs = [list(map(moments, both(library, photo, name, step, draws))) for step in SEVERITIES]
    assert_alike(*np.mean(pairs, axis=0), shift, share)
