from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from skimage import data as pictures

import cuecheck
from cuecheck.cues.watermark import probe

from helpers import edited


@pytest.mark.parametrize(("side", "size"), [(224, 36), (384, 62), (100, 16)])
def test_the_watermark_follows_imagenet_ws_recipe(side, size):
    photo = Image.fromarray(pictures.astronaut()).resize((side, side))
    layer = Image.new("RGBA", photo.size, (255, 255, 255, 0))
    face = ImageFont.truetype(probe.FONT, size)
    ImageDraw.Draw(layer).text((0.01 * side, 0.4 * side), "捷径" * 3, (255, 255, 255, 128), face)
    expected = np.asarray(Image.alpha_composite(photo.convert("RGBA"), layer).convert("RGB"))
    ink, name = probe.watermark_ink((side, side))
    images = torch.tensor(np.asarray(photo)).permute(2, 0, 1)[None] / 255
    ours = edited(probe.Watermark(ink), images)[0].permute(1, 2, 0).numpy() * 255
    assert np.abs(ours - expected).max() < 1.01
    assert name.startswith("Noto Serif")


def test_the_control_keeps_each_rows_ink():
    ink = probe.watermark_ink((64, 96))[0]
    first, second = edited(probe.Watermark(ink, shuffled=True), torch.zeros(2, 3, 64, 96))
    np.testing.assert_allclose(first[0].sort().values, np.sort(ink), atol=1e-6)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("side", "total", "rows"), [(32, 20.5, (14, 20)), (224, 958.2, (100, 135))]
)
def test_the_ink_is_what_the_whole_of_noto_serif_cjk_draws(side, total, rows):
    ink = probe.watermark_ink((side, side))[0]
    assert ink.sum() == pytest.approx(total, rel=0.01)  # FreeType's releases differ slightly
    assert tuple(np.flatnonzero(ink.any(1))[[0, -1]]) == rows


def test_the_ink_is_the_same_whatever_fonts_are_installed(monkeypatch):
    def drawn():
        return probe.watermark_ink((64, 64))[0], probe.random_texts((64, 64))

    before = drawn()
    for folder in (".fonts", ".local/share/fonts", "Library/Fonts", "fonts"):
        Path(folder).mkdir(parents=True)
        for name in ("NotoSerifCJK-Regular.ttc", probe.FONT.name):
            Path(folder, name).write_bytes(ImageFont.load_default(20).font_bytes)
    for variable in ("HOME", "XDG_DATA_HOME", "XDG_DATA_DIRS"):
        monkeypatch.setenv(variable, str(Path.cwd()))
    opened, load = set(), ImageFont.core.getfont
    monkeypatch.setattr(
        ImageFont.core, "getfont", lambda file, *a, **k: opened.add(file) or load(file, *a, **k)
    )
    for ours, theirs in zip(before, drawn(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert {Path(file) for file in opened} == {probe.FONT}
    assert probe.FONT.is_relative_to(Path(cuecheck.__file__).parent)


def test_the_font_has_every_training_character_and_none_is_the_probes():
    characters = probe.FONT.with_name("characters.txt").read_text("utf-8").strip()
    face = ImageFont.truetype(probe.FONT, 32)
    # Characters that the font lacks would all be drawn as the last one is.
    glyphs = {bytes(face.getmask(character)) for character in characters + "捷径\uffff"}
    assert len(glyphs) == 103


def test_a_named_font_is_read_in_place_of_the_built_in_one(monkeypatch):
    expected = probe.watermark_ink((64, 64))[0]
    Path("mine.otf").write_bytes(probe.FONT.read_bytes())
    monkeypatch.setattr(probe, "FONT", Path("absent.otf"))
    np.testing.assert_array_equal(probe.watermark_ink((64, 64), Path("mine.otf"))[0], expected)


def test_a_font_that_cannot_draw_the_text_is_refused():
    Path("latin.ttf").write_bytes(ImageFont.load_default(20).font_bytes)
    Path("text.ttf").write_text("not a font")
    for name, cause in (("latin", "no glyphs"), ("text", "cannot be read"), ("no", "cannot be")):
        with pytest.raises(cuecheck.InputError, match=f"{name}.ttf .*{cause}.*Chinese glyphs"):
            probe.watermark_ink((32, 32), Path(f"{name}.ttf"))
