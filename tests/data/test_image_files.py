"""Image files as cameras, scanners and editors write them, read through `load_images`."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from cuecheck import InputError, load_images
from cuecheck.core.spec import InputSpec
from cuecheck.engine.loading import check_images

import helpers

SPEC = InputSpec((32, 32))


def checked(*names, skip=False, **options):
    Path("m.csv").write_text("path,label\n" + "".join(f"{name},x\n" for name in names))
    run = helpers.quiet_run(cache=True)
    return check_images(load_images("m.csv", **options), skip, run.cache, run.progress)[0]


def colours(data):
    return data.load(range(len(data)), SPEC).images[:, :, 16, 16].numpy()


def grey(name, value, kind):
    Image.fromarray(np.full((40, 40), value, kind)).save(name)
    return name


def png(width, height, bits=8, kind=0, rows=b""):
    """Written by hand, since Pillow writes neither 16-bit colour nor a header that lies."""

    def chunk(name, body):
        check = struct.pack(">I", zlib.crc32(name + body))
        return struct.pack(">I", len(body)) + name + body + check

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, kind, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm", "jp2"])
def test_deep_images_share_one_scale_and_are_never_stretched(suffix):
    names = [grey(f"{value}.{suffix}", value, np.uint16) for value in (1000, 4095)]
    with pytest.raises(InputError, match=r"reach 6\.2% of white.*0,4095"):
        checked(*names)
    data = checked(*names, grey(f"bright.{suffix}", 52428, np.uint16))
    assert colours(data)[:, 0] == pytest.approx([1000 / 65535, 4095 / 65535, 0.8])

    stated = checked(*names, grey("plain.png", 51, np.uint8), value_range="0,4095")
    assert colours(stated)[:, 0] == pytest.approx([1000 / 4095, 1, 0.2])
    assert stated.notes == ("In images deeper than 8 bits, 0 is black and 4095 is white.",)
    assert stated.select([0, 1]).fingerprint() != data.select([0, 1]).fingerprint()


@pytest.mark.parametrize("kind", [np.float32, np.int32])
@pytest.mark.parametrize("given", ["-1000,3000", "-1000:3e3", "[-1000, 3000]", (-1000, 3000)])
def test_floats_and_signed_values_take_a_stated_range(kind, given):
    name = grey("ct.tif", -200, kind)
    assert colours(checked(name, value_range=given))[0] == pytest.approx([0.2] * 3)
    with pytest.raises(InputError, match=r"ct\.tif cannot be read: values from -200 .*--value-r"):
        checked(name)


@pytest.mark.parametrize("given", ["", "4095", "5,5", "9,1", "0,inf", "a,b", (1, 2, 3), 4095])
def test_a_bad_range_is_refused(given):
    with pytest.raises(InputError, match="value_range= cannot be"):
        checked("a.png", value_range=given)


def test_a_float_image_with_holes_is_refused():
    with pytest.raises(InputError, match=r"a\.tif cannot be read: NaN"):
        checked(grey("a.tif", np.nan, np.float32))


@pytest.mark.parametrize("name", ["a.png", "alpha.png", "a.tif", "zipped.tif", "big.tif", "a.ppm"])
def test_deep_colour_keeps_every_bit(name):
    import cv2
    import tifffile

    def write(colour):
        values = np.full((32, 32, 4), (*colour, 65535), np.uint16)
        if name.endswith(".tif"):
            how = {"zipped.tif": {"compression": "zlib"}, "big.tif": {"byteorder": ">"}}
            tifffile.imwrite(name, values[..., :3], photometric="rgb", **how.get(name, {}))
        else:
            cv2.imwrite(name, values[..., [2, 1, 0, 3] if name == "alpha.png" else [2, 1, 0]])
        return np.array(colour)

    colour = write((1000, 65535, 129))
    assert colours(checked(name))[0] == pytest.approx(colour / 65535, abs=1e-6)
    colour = write((1000, 4095, 129))
    with pytest.raises(InputError, match="--value-range 0,4095"):
        checked(name)
    for loader in (None, Image.open):
        found = colours(checked(name, value_range=(0, 4095), loader=loader))[0]
        assert found == pytest.approx(colour / 4095, abs=1e-6)


def test_deep_grey_with_alpha_goes_on_white():
    row = b"\0" + struct.pack(">2H", 20000, 32768) * 32
    Path("a.png").write_bytes(png(32, 32, 16, 4, row * 32))
    assert colours(checked("a.png"))[0] == pytest.approx([0.5 + 10000 / 65535] * 3, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "mode", "colour", "hidden"),
    [
        ("a.gif", "P", 0, 0),
        ("a.png", "P", 0, 0),
        ("a.png", "L", 9, 9),
        ("a.png", "RGB", (9, 0, 0), (9, 0, 0)),
    ],
)
def test_a_transparent_colour_is_white(name, mode, colour, hidden):
    Image.new(mode, (32, 32), colour).save(name, transparency=hidden)
    assert colours(checked(name)).tolist() == [[1, 1, 1]]


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 2)])
def test_a_dot_or_a_sliver_is_framed(size):
    Image.new("RGB", size, (255, 0, 51)).save("a.png")
    images = checked("a.png").load([0], InputSpec((224, 224), 0.875, False)).images
    assert torch.equal(images, torch.tensor([1, 0, 0.2]).view(1, 3, 1, 1).expand(1, 3, 224, 224))


def test_a_cut_file_is_refused_even_where_a_script_lets_them_through(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    Image.effect_noise((200, 200), 50).save(path := Path("a.jpg"))
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(InputError, match=r"a\.jpg cannot be read: truncated file"):
        checked("a.jpg")
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_the_pixel_limit_is_checked_from_the_header_and_can_be_moved():
    pillows = Image.MAX_IMAGE_PIXELS
    Path("over.png").write_bytes(png(17_895_698, 10))
    Path("at.png").write_bytes(png(17_895_697, 10, bits=1))
    Path("far.png").write_bytes(png(10**6, 10**6))
    with pytest.raises(InputError, match=r"178,956,980 pixels, over .* 178,956,970, which --max-p"):
        checked("over.png")
    with pytest.raises(InputError, match="far over the limit"):
        checked("far.png")
    # These pass by their headers, and only then are found to hold nothing.
    for name, limit in (("at.png", None), ("over.png", 2 * 10**8)):
        with pytest.raises(InputError, match="truncated"):
            checked(name, max_pixels=limit)
    assert len(checked(grey("a.png", 0, np.uint8), max_pixels=1600)) == 1
    with pytest.raises(InputError, match="1,600 pixels, over the limit of 1,599"):
        checked("a.png", max_pixels=1599)
    assert pillows == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("start", "reason"),
    [
        (bytes(128) + b"DICM", "a DICOM file, .*--loader"),
        (b"\0\0\0\x18ftypheic", "a HEIC file, .*--loader"),
        (bytes(344) + b"n+1\0", "a NIfTI volume"),
        (b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a JPEG"),  # which is a program
    ],
    ids=["dicom", "heic", "nifti", "lfs", "postscript"],
)
def test_another_format_is_named_by_its_content(start, reason):
    Path("a.jpg").write_bytes(start + bytes(600))
    with pytest.raises(InputError, match=rf"a\.jpg cannot be read: {reason}"):
        checked("a.jpg")


def test_unreadable_images_are_counted_by_group():
    rows = [f"{grey(f'{n}.png', n, np.uint8)},{'xy'[n % 2]},{'ns'[n // 4]}" for n in range(8)]
    Path("m.csv").write_text("\n".join(["path,label,site", *rows]))
    for number in (0, 2, 5):
        Path(f"{number}.png").write_bytes(b"")
    run = helpers.quiet_run()
    data, _ = check_images(load_images("m.csv"), True, run.cache, run.progress)
    assert data.table["path"].tolist() == ["1.png", "3.png", "4.png", "6.png", "7.png"]
    assert data.notes == (
        "Unreadable, and left out: 2 of 2 in 'x, site n'; 1 of 2 in 'y, site s'.",
    )


@pytest.mark.parametrize(
    "made",
    [
        lambda values: Image.fromarray(values),
        lambda values: values,
        lambda values: values.transpose(2, 0, 1),
        lambda values: values.astype(np.uint16) * 257,
        lambda values: torch.from_numpy(values).permute(2, 0, 1) / 255,
    ],
)
def test_a_loader_gives_the_pixels_that_a_file_would(made):
    values = np.random.default_rng(0).integers(0, 256, (50, 40, 3), np.uint8)
    Image.fromarray(values).save("a.png")
    np.save("a.npy", values)
    data = checked("a.npy", loader=lambda path: made(np.load(path)))
    assert torch.equal(data.load([0], SPEC).images, checked("a.png").load([0], SPEC).images)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (lambda path: 1 / 0, "the loader raised ZeroDivisionError"),
        (lambda path: None, "a NoneType, and not a PIL image"),
        (lambda path: np.zeros((9, 40, 40)), "volumes are not supported"),
        (lambda path: np.full((40, 40), 200.0), r"outside 0 to 1.*value_range=\(0, 255\)"),
        (lambda path: np.full((40, 40), -1.5), "normalised already"),
        (lambda path: np.ones((40, 40), np.int16), "does not say what white is"),
        (lambda path: torch.rand(3, 40, 40), "differs from one read to the next"),
        ("os:system", "Write it as FILE.py:FUNCTION"),
        ("gone.py:read", r"gone\.py cannot be run"),
    ],
)
def test_a_doubtful_loader_is_refused(loader, message):
    with pytest.raises(InputError, match=message):
        checked(grey("a.png", 0, np.uint8), loader=loader)


def test_a_changed_loader_is_never_answered_from_the_cache():
    name = grey("a.png", 0, np.uint8)
    dim, bright = (checked(name, loader=lambda _, v=v: np.full((9, 9), v)) for v in (0.25, 0.75))
    assert dim.fingerprint() != bright.fingerprint()
    assert colours(bright)[0] == pytest.approx([0.75] * 3)


def test_deep_jpeg_2000_and_avif_are_right_or_refused():
    import cv2

    def avif(name, value):
        options = [cv2.IMWRITE_AVIF_DEPTH, 12, cv2.IMWRITE_AVIF_QUALITY, 100]
        cv2.imwrite(name, np.full((40, 40, 3), value, np.uint16), options)
        return name

    assert colours(checked(avif("full.avif", 2048))) == pytest.approx(0.5, abs=0.01)
    with pytest.raises(InputError, match="nearly black"):
        checked(avif("dim.avif", 1023))
    with pytest.raises(InputError, match="only from 0 to 4095"):
        checked("dim.avif", value_range="0,1023")
    cv2.imwrite("white.jp2", np.full((64, 64, 3), 65535, np.uint16))
    with pytest.raises(InputError, match="JPEG2000 of 16 bits"):
        checked("white.jp2")
    with pytest.raises(InputError, match="nearly black"):
        checked(grey("grey.j2k", 2048, np.uint16))
    assert colours(checked("grey.j2k", value_range="0,4095")) == pytest.approx(0.5, abs=0.01)
    # The same samples, which are stored around the middle of the range, in a header of 12 bits.
    content = bytearray(Path(grey("twelve.j2k", 32768 - 512, np.uint16)).read_bytes())
    content[42] = 11
    Path("twelve.j2k").write_bytes(content)
    for value_range in (None, "0,4095"):
        found = colours(checked("twelve.j2k", "grey.j2k", value_range=value_range))
        assert found[0] == pytest.approx(1536 / 4095)
