import colorsys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from skimage import data as pictures
from skimage import feature

import cuecheck
from cuecheck.cues.colour import edits as colour
from cuecheck.cues.marks import overlay
from cuecheck.cues.texture import edits as texture
from cuecheck.cues.watermark import edits
from cuecheck.data.batch import Batch
from cuecheck.edits import swap


def edited(edit, images, **masks):
    ids = torch.arange(len(images))
    return edit(Batch(ids, images, ids, masks=masks), ids).images


@pytest.mark.parametrize(("side", "size"), [(224, 36), (384, 62), (100, 16)])
def test_the_watermark_follows_imagenet_ws_recipe(side, size):
    photo = Image.fromarray(pictures.astronaut()).resize((side, side))
    layer = Image.new("RGBA", photo.size, (255, 255, 255, 0))
    face = ImageFont.truetype(edits.FONT, size)
    ImageDraw.Draw(layer).text((0.01 * side, 0.4 * side), "捷径" * 3, (255, 255, 255, 128), face)
    expected = np.asarray(Image.alpha_composite(photo.convert("RGBA"), layer).convert("RGB"))
    ink, name = edits.watermark_ink((side, side))
    images = torch.tensor(np.asarray(photo)).permute(2, 0, 1)[None] / 255
    ours = edited(edits.Watermark(ink), images)[0].permute(1, 2, 0).numpy() * 255
    assert np.abs(ours - expected).max() < 1.01
    assert name.startswith("Noto Serif")


def test_the_control_keeps_each_rows_ink():
    ink = edits.watermark_ink((64, 96))[0]
    first, second = edited(edits.Watermark(ink, shuffled=True), torch.zeros(2, 3, 64, 96))
    np.testing.assert_allclose(first[0].sort().values, np.sort(ink), atol=1e-6)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("side", "total", "rows"), [(32, 20.5, (14, 20)), (224, 958.2, (100, 135))]
)
def test_the_ink_is_what_the_whole_of_noto_serif_cjk_draws(side, total, rows):
    ink = edits.watermark_ink((side, side))[0]
    assert ink.sum() == pytest.approx(total, rel=0.01)  # FreeType's releases differ slightly
    assert tuple(np.flatnonzero(ink.any(1))[[0, -1]]) == rows


def test_the_ink_is_the_same_whatever_fonts_are_installed(monkeypatch):
    def drawn():
        return edits.watermark_ink((64, 64))[0], edits.random_texts((64, 64))

    before = drawn()
    for folder in (".fonts", ".local/share/fonts", "Library/Fonts", "fonts"):
        Path(folder).mkdir(parents=True)
        for name in ("NotoSerifCJK-Regular.ttc", edits.FONT.name):
            Path(folder, name).write_bytes(ImageFont.load_default(20).font_bytes)
    for variable in ("HOME", "XDG_DATA_HOME", "XDG_DATA_DIRS"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    opened, load = set(), ImageFont.core.getfont
    monkeypatch.setattr(
        ImageFont.core, "getfont", lambda file, *a, **k: opened.add(file) or load(file, *a, **k)
    )
    for ours, theirs in zip(before, drawn(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert {Path(file) for file in opened} == {edits.FONT}
    assert edits.FONT.is_relative_to(Path(cuecheck.__file__).parent)


def test_the_font_has_every_training_character_and_none_is_the_probes():
    characters = edits.FONT.with_name("characters.txt").read_text("utf-8").strip()
    face = ImageFont.truetype(edits.FONT, 32)
    # Characters that the font lacks would all be drawn as the last one is.
    glyphs = {bytes(face.getmask(character)) for character in characters + "捷径\uffff"}
    assert len(glyphs) == 103


def test_a_named_font_is_read_in_place_of_the_built_in_one(monkeypatch):
    expected = edits.watermark_ink((64, 64))[0]
    Path("mine.otf").write_bytes(edits.FONT.read_bytes())
    monkeypatch.setattr(edits, "FONT", Path("absent.otf"))
    np.testing.assert_array_equal(edits.watermark_ink((64, 64), Path("mine.otf"))[0], expected)


def test_a_font_that_cannot_draw_the_text_is_refused():
    Path("latin.ttf").write_bytes(ImageFont.load_default(20).font_bytes)
    Path("text.ttf").write_text("not a font")
    for name, cause in (("latin", "no glyphs"), ("text", "cannot be read"), ("no", "cannot be")):
        with pytest.raises(cuecheck.InputError, match=f"{name}.ttf .*{cause}.*Chinese glyphs"):
            edits.watermark_ink((32, 32), Path(f"{name}.ttf"))


def test_a_stamp_and_its_patch_cover_as_much_in_the_same_place():
    stamp = Image.new("RGBA", (40, 20))
    ImageDraw.Draw(stamp).ellipse((4, 2, 35, 17), "white")
    rgba = overlay.fitted(stamp, (80, 100), 0.5)
    assert rgba.shape == (4, 20, 40)
    stamped, patched = (
        edited(kind(rgba), torch.full((6, 3, 80, 100), 0.5))[:, 0].numpy() - 0.5
        for kind in (overlay.Stamp, overlay.NeutralPatch)
    )
    np.testing.assert_allclose(stamped.sum((1, 2)), -patched.sum((1, 2)), rtol=1e-4)
    centres = [[ndimage.center_of_mass(image) for image in some] for some in (stamped, patched)]
    np.testing.assert_allclose(*centres, atol=0.1)
    assert len(set(centres[0])) == 6


def test_the_patch_for_a_coloured_stamp_is_black_or_white():
    red = overlay.fitted(Image.new("RGBA", (4, 4), "red"), (32, 32), 1)
    patched = edited(overlay.NeutralPatch(red), torch.rand(20, 3, 32, 32))
    assert {tuple(image.unique().tolist()) for image in patched} == {(0,), (1,)}


def test_a_stamp_that_is_no_picture_is_refused():
    Image.new("RGBA", (8, 8)).save("clear.png")
    for name, cause in (("clear.png", "wholly transparent"), ("gone.png", "no such file")):
        with pytest.raises(cuecheck.InputError, match=f"{name} .*{cause}"):
            overlay.read_stamp(Path(name))


def test_half_a_turn_of_hue_is_the_complement():
    pixel = (0.6, 0.4, 0.3)
    images = torch.tensor(pixel).view(1, 3, 1, 1)
    turned = edited(colour.TurnHue(least=180), images).flatten().tolist()
    hues = [colorsys.rgb_to_hsv(*rgb)[0] for rgb in (pixel, turned)]
    assert (hues[1] - hues[0]) % 1 == pytest.approx(0.5, abs=1e-5)
    assert sum(turned) == pytest.approx(sum(pixel))


def test_greyscale_is_pillows():
    photo = pictures.astronaut()[:32, :32]
    ours = edited(colour.Greyscale(), torch.tensor(photo).permute(2, 0, 1)[None] / 255)[0, 1]
    assert np.abs(ours.numpy() * 255 - np.asarray(Image.fromarray(photo).convert("L"))).max() < 0.51


@given(st.sampled_from([2, 4, 8]), st.integers(28, 45), st.integers(28, 45))
def test_shuffling_moves_whole_patches_and_never_none(grid, height, width):
    images = torch.arange(height * width).float().view(1, 1, height, width).repeat(30, 3, 1, 1)
    shuffled = edited(texture.ShufflePatches(grid), images)
    assert torch.equal(shuffled.flatten(2).sort().values, images.flatten(2))
    assert (shuffled != images).flatten(1).any(1).all()
    assert (shuffled[..., : height // grid, : width // grid].diff() == 1).all()


def test_edges_are_scikit_images_to_within_a_pixel():
    photo = pictures.camera()[::2, ::2] / 255
    theirs = feature.canny(photo, 2, 0.1, 0.2)[4:-4, 4:-4]
    ours = texture.canny(torch.tensor(photo).float()[None, None], 2)[0, 0, 4:-4, 4:-4].numpy()
    for one, other in ((ours, theirs), (theirs, ours)):
        assert ndimage.binary_dilation(other, np.ones((3, 3)))[one].mean() > 0.95


@given(st.integers(0, 20), st.integers(0, 20), st.integers(1, 40), st.integers(1, 31))
def test_erasing_leaves_no_pixel_of_the_object(top, left, height, width):
    mask = torch.zeros(1, 1, 32, 32, dtype=torch.bool)
    mask[..., top : top + height, left : left + width] = True
    images = torch.where(mask, 2.0, torch.rand(1, 3, 32, 32))
    erased = swap.erased(images, [mask])
    assert erased.max() <= 1
    far = torch.from_numpy(~ndimage.binary_dilation(mask[0, 0].numpy(), np.ones((3, 3))))
    assert torch.equal(erased[..., far], images[..., far])


def test_erasing_leaves_no_outline():
    images, square = torch.rand(1, 3, 32, 32), torch.zeros(1, 1, 32, 32, dtype=torch.bool)
    square[..., 8:24, 8:24] = True
    assert torch.equal(swap.erased(images, [square]), swap.erased(images, [square.triu()]))
