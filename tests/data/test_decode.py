import numpy as np
import pytest
import timm.data
import torch
from PIL import Image

from cuecheck.core.spec import InputSpec
from cuecheck.data.decoder import Decoder
from cuecheck.data.image_files import UnreadableError, as_floats

SPEC = InputSpec((32, 32))


def read_pixels(path, spec):
    return as_floats(Decoder().read(path).levels(spec))


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("deep.png", Image.fromarray(np.full((40, 40), 32768, np.uint16)), (0.5, 0.5, 0.5)),
        ("deep.tif", Image.fromarray(np.full((40, 40), 32768, np.uint16)), (0.5, 0.5, 0.5)),
        ("float.tif", Image.fromarray(np.full((40, 40), 0.25, np.float32)), (0.25, 0.25, 0.25)),
        ("cmyk.jpg", Image.new("CMYK", (40, 40), (0, 255, 255, 0)), (1, 0, 0)),
        ("grey.jpg", Image.new("L", (40, 40), 51), (0.2, 0.2, 0.2)),
        ("hidden.png", Image.new("RGBA", (40, 40), (255, 0, 0, 0)), (1, 1, 1)),
        ("half.png", Image.new("LA", (40, 40), (0, 128)), (0.5, 0.5, 0.5)),
        ("palette.gif", Image.new("RGB", (40, 40), (0, 0, 255)), (0, 0, 1)),
        ("bits.bmp", Image.new("1", (40, 40), 1), (1, 1, 1)),
    ],
)
def test_every_mode_gives_its_true_colour(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    assert read_pixels(tmp_path / name, SPEC)[16, 16] == pytest.approx(colour, abs=0.01)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    image = Image.new("RGB", (80, 40))
    image.paste("white", (0, 0, 40, 40))  # the left half, which turns into the top
    exif = Image.Exif()
    exif[274] = 6
    image.save(path := tmp_path / f"turned.{suffix}", exif=exif)
    pixels = read_pixels(path, SPEC)
    assert Decoder().read(path, draft=True).size == (40, 80)
    assert pixels[:12].mean() > 0.95
    assert pixels[-12:].mean() < 0.05


def test_content_decides_the_format(tmp_path):
    noise(32, 32).save(tmp_path / "a.jpg", "PNG")
    assert (read_pixels(tmp_path / "a.jpg", SPEC) * 255).round().tolist() == np.array(
        noise(32, 32)
    ).tolist()


@pytest.mark.parametrize("shape", [(375, 500), (333, 227), (224, 224)])
@pytest.mark.parametrize("crop", [0.875, 0.95])
def test_framing_equals_timms(tmp_path, shape, crop):
    noise(*shape).save(tmp_path / "a.png")
    theirs = timm.data.create_transform(
        224, crop_pct=crop, interpolation="bicubic", mean=[0] * 3, std=[1] * 3
    )
    ours = read_pixels(tmp_path / "a.png", InputSpec((224, 224), crop, False, "bicubic"))
    torch.testing.assert_close(torch.from_numpy(ours).permute(2, 0, 1), theirs(noise(*shape)))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_a_cut_file_is_caught_in_a_draft(tmp_path, suffix):
    noise(200, 200).save(path := tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(UnreadableError, match=r"truncated|damaged"):
        Decoder().read(path, draft=True)


def test_what_is_not_one_picture_says_why(tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "text.png").write_text("hello")
    noise(9, 9).save(tmp_path / "stack.tif", save_all=True, append_images=[noise(9, 9)])
    Image.fromarray(np.full((9, 9), 900, np.float32)).save(tmp_path / "wide.tif")
    reasons = {"empty.png": "empty", "text.png": "not a JPEG", "stack.tif": "2 pages"}
    for name, reason in {**reasons, "wide.tif": "outside 0 to 1", "gone.png": "no such"}.items():
        with pytest.raises(UnreadableError, match=reason):
            Decoder().read(tmp_path / name, draft=True)
