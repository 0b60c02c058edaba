from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.data.decoder import Decoder
from cuecheck.data.image_files import UnreadableError, as_floats
from cuecheck.data.masks import box_mask, read_mask

SPEC = InputSpec((32, 32))
REGION = np.zeros((32, 32), dtype=bool)
REGION[8:24, 0:16] = True


def read(mask, name="mask.png", values=(), **options):
    Image.new("RGB", (32, 32)).save("photo.png")
    mask.save(name, **options)
    return read_mask(Path(name), Path("photo.png"), SPEC, values)


def paletted():
    mask = Image.fromarray(REGION.astype(np.uint8))
    mask.putpalette([255, 255, 255, 0, 0, 0])
    return mask


def cut_out():
    photo = np.random.default_rng(0).integers(0, 256, (32, 32, 4), dtype=np.uint8)
    photo[..., 3] = REGION * 255
    return Image.fromarray(photo)


@pytest.mark.parametrize(
    ("mask", "name"),
    [
        (Image.fromarray(REGION), "bits.png"),
        (Image.fromarray(REGION.astype(np.uint8)), "ones.png"),
        (Image.fromarray(REGION * np.uint8(255)), "white.png"),
        (Image.fromarray(REGION * np.uint8(255)), "lossy.jpg"),
        (Image.fromarray(REGION * np.uint8(255)).convert("RGB"), "grey.bmp"),
        (Image.fromarray(REGION * np.uint8(255)).convert("RGBA"), "opaque.png"),
        (Image.fromarray(REGION * np.uint16(65535)), "deep.png"),
        (Image.fromarray(REGION.astype(np.float32)), "float.tif"),
        (Image.fromarray(REGION[..., None] * np.uint8([128, 0, 0])), "red.png"),
        (Image.fromarray(REGION.repeat(2, 0).repeat(2, 1)), "larger.png"),
        (paletted(), "palette.png"),
        (cut_out(), "cut-out.png"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_spelling_marks_the_same_region(mask, name):
    assert np.array_equal(read(mask, name), REGION)


def test_a_trimap_needs_its_values():
    trimap = np.where(REGION, 1, 2).astype(np.uint8)
    with pytest.raises(cuecheck.InputError, match="--mask-values"):
        read(Image.fromarray(trimap))
    trimap[8] = np.where(REGION[8], 3, 2)
    assert np.array_equal(read(Image.fromarray(trimap), values=(1, 3)), REGION)


def test_soft_edges_take_a_range():
    Image.new("RGB", (32, 32)).save("a.png")
    Image.fromarray(np.where(REGION, 200, np.arange(32)).astype(np.uint8)).save("soft.png")
    Path("list.csv").write_text("path,label,mask\na.png,cat,soft.png\n")
    data = cuecheck.load_images("list.csv", mask_values="128-255")
    assert np.array_equal(data.masks([0], SPEC, "object")[0, 0], REGION)


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(UnreadableError, match="16x32 pixels, for an image of 32x32"):
        read(Image.fromarray(REGION[:16]))


@given(st.integers(1, 8), st.sampled_from([1.0, 0.8]), st.sampled_from(["png", "tif"]))
def test_a_mask_lines_up_with_a_turned_and_cropped_image(turn, crop, kind):
    stored = np.zeros((40, 80), dtype=np.uint8)
    stored[4:22, 30:44] = 255
    tags = Image.Exif()
    tags[0x0112] = turn
    Image.fromarray(stored).save(photo := Path(f"photo.{kind}"), exif=tags)
    Image.fromarray(stored).save("untagged.png")
    Image.fromarray(stored).save(f"tagged.{kind}", exif=tags)
    spec = InputSpec((32, 32), crop, crop == 1, "nearest")
    bright = as_floats(Decoder().read(photo).levels(spec))[..., 0] > 0.5
    assert bright.any()
    for name in ("untagged.png", f"tagged.{kind}"):
        assert np.array_equal(read_mask(Path(name), photo, spec, ()), bright), name


def test_a_mask_drawn_on_the_upright_image_is_not_turned_again():
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.new("RGB", (64, 32)).save("photo.jpg", exif=tags)
    Image.fromarray(REGION.repeat(2, 0)).save("mask.png")
    assert np.array_equal(read_mask(Path("mask.png"), Path("photo.jpg"), SPEC, ()), REGION)


def test_a_box_is_in_the_pixels_of_its_image():
    Image.new("RGB", (128, 64)).save("photo.png")
    assert np.array_equal(box_mask([0, 16, 64, 48], Path("photo.png"), SPEC), REGION)
    with pytest.raises(UnreadableError, match="x=300"):
        box_mask([0, 0, 300, 48], Path("photo.png"), SPEC)


def test_columns_that_only_share_a_name_are_attributes():
    rows = [f"{n}.png,cat,{'yes' if n % 2 else 'no'},{'AB'[n % 2]},t{n}" for n in range(30)]
    Path("list.csv").write_text("\n".join(["path,label,mask,box,texture_label", *rows]))
    data = cuecheck.load_images("list.csv")
    assert (data.mask_names, list(data.attribute_values)) == ((), ["mask", "box", "texture_label"])
