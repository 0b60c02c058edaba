"""Style transfer, its styles, and the cache of stylised images."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from torch import nn

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.cues.texture import neural_style
from cuecheck.cues.texture.neural_style import load_encoder
from cuecheck.cues.texture.styles import styles_from, texture
from cuecheck.cues.texture.transfer import (
    Drape,
    FourierSwap,
    StyleSettings,
    Stylise,
    StylisedCopies,
)
from cuecheck.data.imageset import TensorImages
from cuecheck.engine.run import Run
from cuecheck.stats.measures import FACTORS, Dimensions, covariances
from cuecheck.synthetic.textured_shapes import TexturedShapes
from cuecheck.training.loop import TrainingError

import helpers

SPEC = InputSpec((32, 32))
ENCODER = "builtin:small-cnn"


@pytest.fixture(scope="module")
def shapes():
    return TexturedShapes(train=72, val=24, test=24).make(0).in_memory().splits["train"]


def pair(shapes, count=4):
    styles = torch.stack([texture(seed, SPEC.shape) for seed in range(count)])
    return shapes.load(range(count), SPEC).images, styles


@given(st.integers(0, 2**62), st.integers(28, 70), st.integers(28, 70))
def test_a_drawn_texture_repeats_and_is_never_blank(seed, height, width):
    drawn = texture(seed, (height, width))
    assert drawn.shape == (3, height, width)
    assert torch.equal(drawn, texture(seed, (height, width)))
    assert 0 <= drawn.min() <= drawn.max() <= 1
    assert drawn.std((1, 2)).max() > 0.01


def test_the_fourier_swap_agrees_with_numpy():
    content, style = 0.4 + 0.2 * torch.rand(2, 2, 3, 31, 40)
    own, lent = np.fft.fft2(content.numpy()), np.fft.fft2(style.numpy())
    mixed = (0.7 * np.abs(own) + 0.3 * np.abs(lent)) * np.exp(1j * np.angle(own))
    np.testing.assert_allclose(
        FourierSwap(0.3)(content, style), np.fft.ifft2(mixed).real, atol=1e-5
    )


@pytest.mark.parametrize("transfer", [Drape(), FourierSwap()])
def test_no_image_depends_on_its_batch_and_blank_ones_stay_finite(transfer, shapes):
    content, style = pair(shapes)
    content[0], style[1] = 0.5, 0.0
    together = transfer(content, style)
    alone = torch.cat([transfer(c[None], s[None]) for c, s in zip(content, style, strict=True)])
    torch.testing.assert_close(together[2:], alone[2:], atol=1e-4, rtol=0)
    assert 0 <= together.min() <= together.max() <= 1


def test_drape_keeps_the_outline_and_swaps_the_texture():
    y, x = torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")
    inside = (x - 32).hypot(y - 32) < 20
    content = (0.3 + inside * (0.4 + 0.1 * (x * torch.pi / 2).sin())).expand(1, 3, -1, -1)
    style = (0.5 + 0.1 * (y * torch.pi / 2).sin()).expand(1, 3, -1, -1)
    drawn = Drape()(content, style)[0].mean(0)
    assert ((drawn > drawn.mean() + 0.05) == inside).float().mean() > 0.9
    middle = drawn[24:40, 24:40]
    assert middle.diff(dim=0).abs().mean() > 4 * middle.diff(dim=1).abs().mean()


def test_drape_erases_a_coarser_texture_when_told_its_size():
    x = torch.arange(128.0).expand(128, -1)
    content = (0.3 + 0.4 * (x.T > 64) + 0.1 * (x * torch.pi / 8).sin()).expand(1, 3, -1, -1)
    style = torch.full_like(content, 0.5)
    left = [Drape(grain=g)(content, style)[0, 0, 20, 24:-24].std() for g in (None, 1 / 8)]
    assert left[1] < left[0] / 4


def test_adain_gives_the_content_the_styles_moments():
    content = torch.tensor([1.0, 3, 1, 3]).view(1, 1, 2, 2)
    style = torch.tensor([0.0, 0, 8, 8]).view(1, 1, 2, 2)
    assert neural_style.adapted(content, style).flatten().tolist() == pytest.approx(
        [0, 8, 0, 8], abs=1e-3
    )


def test_gatys_moves_the_gram_matrices_towards_the_style(shapes):
    encoder, (content, style) = load_encoder(ENCODER, neural_style.GATYS_STRIDE), pair(shapes, 1)
    with torch.inference_mode():
        drawn = neural_style.Gatys(encoder, 15)(content, style)

    def distance(images):
        return (neural_style.gram(encoder(images)[0]) - neural_style.gram(encoder(style)[0])).norm()

    assert distance(drawn) < 0.5 * distance(content)


def test_an_untrained_encoder_is_the_same_each_time():
    first = load_encoder(ENCODER, 4).identity
    torch.manual_seed(5)
    assert load_encoder(ENCODER, 4).identity == first


def test_a_decoder_is_trained_once_and_can_be_given_as_a_file(shapes, monkeypatch):
    settings = StyleSettings("adain", encoder=ENCODER, steps=3)
    trained = settings.transfer("stylize", shapes, SPEC, Run(quiet=True))()
    monkeypatch.setattr(neural_style, "_loss", None)
    again = settings.transfer("stylize", shapes, SPEC, Run(quiet=True))()
    assert again.fingerprint() == trained.fingerprint()
    assert again(*pair(shapes)).shape == (4, 3, 32, 32)

    torch.save(trained.decoder.state_dict(), "decoder.pth")
    given_ = StyleSettings("adain", encoder=ENCODER, decoder="decoder.pth")
    read = given_.transfer("stylize", shapes, SPEC, Run(quiet=True))()
    torch.testing.assert_close(read.decoder.state_dict(), trained.decoder.state_dict())


def test_a_decoder_that_collapses_says_so(shapes, monkeypatch):
    def blank(encoder):
        layer = nn.Conv2d(32, 3, 1)
        nn.init.zeros_(layer.weight)
        return nn.Sequential(nn.Upsample(scale_factor=4), layer)

    monkeypatch.setattr(neural_style, "decoder_for", blank)
    monkeypatch.setattr(neural_style, "_RATE", 0.0)
    with pytest.raises(TrainingError, match="decoder collapsed"):
        StyleSettings("adain", encoder=ENCODER, steps=1).transfer(
            "s", shapes, SPEC, Run(quiet=True)
        )()


def test_the_papers_pair_of_files_loads(shapes):
    def convolutions(places, widths):
        return {
            f"{place}.{name}": torch.full(shape, 1 / (9 * inputs))
            for place, inputs, outputs in zip(places, widths, widths[1:], strict=False)
            for name, shape in (("weight", (outputs, inputs, 3, 3)), ("bias", (outputs,)))
        }

    vgg = convolutions(
        (2, 5, 9, 12, 16, 19, 22, 25, 29), (3, 64, 64, 128, 128, 256, 256, 256, 256, 512)
    )
    torch.save({"0.weight": torch.ones(3, 3, 1, 1), "0.bias": torch.zeros(3), **vgg}, "vgg.pth")
    widths = (512, 256, 256, 256, 256, 128, 128, 64, 64, 3)
    torch.save(convolutions((1, 5, 8, 11, 14, 18, 21, 25, 28), widths), "decoder.pth")
    run = Run(quiet=True)
    read = StyleSettings("adain", 1, "vgg.pth", "decoder.pth").transfer("s", shapes, SPEC, run)()
    assert read(*pair(shapes, 1)).shape == (1, 3, 32, 32)
    with pytest.raises(cuecheck.InputError, match=r"decoder\.pth is not an AdaIN decoder for this"):
        StyleSettings("adain", 1, ENCODER, "decoder.pth").transfer("s", shapes, SPEC, run)
    with pytest.raises(cuecheck.InputError, match=r"decoder\.pth is not AdaIN's normalised VGG"):
        StyleSettings("adain", 1, "decoder.pth").transfer("s", shapes, SPEC, run)


def test_a_stylised_image_is_never_drawn_twice(shapes):
    drawn = []

    class Counting(Drape):
        def __call__(self, content, style):
            drawn.append(len(content))
            return super().__call__(content, style)

    def edit():
        run = Run(quiet=True)
        styles = styles_from(None, SPEC.shape, "training", {}, run)
        return Stylise(StylisedCopies(shapes, SPEC, Counting, styles, run), 2)

    batch, first = shapes.load(range(72), SPEC), edit()
    copies = [first.numbered(copy)(batch, torch.arange(72)).images for copy in (0, 1)]
    assert sum(drawn) == 144
    assert not torch.equal(*copies)
    some = np.array([70, 3, 41])
    for image, row in zip(edit()(batch.select(some), torch.arange(3)).images, some, strict=True):
        assert any(torch.equal(image, copy[row]) for copy in copies)
    assert sum(drawn) == 144


def test_each_purpose_has_its_own_drawn_styles():
    run = Run(quiet=True)
    one, other = (styles_from(None, SPEC.shape, p, {}, run)(range(8)) for p in ("training", "test"))
    assert torch.cdist(one.flatten(1), other.flatten(1)).min() > 1


def test_bad_styles_and_images_are_refused_by_name(tmp_path, striped_folder):
    folder, run = tmp_path / "styles", Run(quiet=True)

    def refused(match):
        with pytest.raises(cuecheck.InputError, match=match):
            styles_from(folder, SPEC.shape, "training", {}, run)

    refused("styles is not a folder")
    folder.mkdir()
    (folder / "notes.txt").write_text("none")
    refused("styles holds no images")
    (folder / "a.png").write_bytes(b"no picture")
    refused(r"a\.png cannot be read")
    Image.new("RGB", (40, 9)).save(folder / "a.png")
    refused(r"a\.png is 9x40, too small to be a style")
    (folder / "a.png").write_bytes(next(striped_folder.rglob("*.png")).read_bytes())
    with pytest.raises(cuecheck.InputError, match="Styles must come from outside the task"):
        cuecheck.mitigate(
            "builtin:small-cnn",
            helpers.striped_images(8, seed=1),
            test=striped_folder,
            remedies=["stylize"],
            settings={"stylize.styles": folder},
            quiet=True,
        )
    tiny = TensorImages(torch.rand(2, 3, 8, 8), torch.arange(2), "ab")
    with pytest.raises(cuecheck.InputError, match="8x8, too small to stylise"):
        StyleSettings().transfer("stylize", tiny, SPEC, run)
    with pytest.raises(cuecheck.InputError, match=r"stylize\.steps has no effect"):
        StyleSettings(steps=3).transfer("stylize", tiny, SPEC, run)


def table_of(features, labels):
    return Table({"unit": np.arange(len(labels)), **covariances(features, labels)})


def test_dimension_scores_are_the_means_over_all_pairs():
    features, labels = np.random.default_rng(0).normal(size=(6, 3, 4)), np.arange(6) % 2
    z = features - features.mean(0)
    variance = features.reshape(-1, 4).var(0).sum()
    shape = [z[i, s] @ z[i, t] for i in range(6) for s in range(3) for t in range(3) if s != t]
    z = features - features.mean(1, keepdims=True)
    z -= z.mean((0, 1))
    grain = [z[i, t] @ z[j, t] for i in range(6) for j in range(6) for t in range(3) if (i - j) % 2]
    scores = np.array([np.mean(shape) / variance, np.mean(grain) / variance, 1])
    table = table_of(features, labels)
    for share, expected in ((False, scores), (True, np.exp(scores) / np.exp(scores).sum())):
        found = [Dimensions(factor=f, share=share).estimate(table).value for f in FACTORS]
        assert found == pytest.approx(expected)
    assert (
        Dimensions(factor="shape", share=True).estimate(table_of(features * 0, labels)).value
        is None
    )


def test_dimension_intervals_cover_the_truth():
    draw, labels, covered = np.random.default_rng(1), np.arange(150) % 2, []
    grain = stats.zscore(draw.normal(size=(5, 8)))
    for _ in range(300):  # each cue and the noise have a third of the variance
        features = draw.normal(size=(150, 1, 8)) + grain + draw.normal(size=(150, 5, 8))
        table = table_of(features, labels)
        found = [Dimensions(factor=f).estimate(table) for f in ("shape", "texture")]
        covered.append([estimate.low < 1 / 3 < estimate.high for estimate in found])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.04)
