"""DICOM files that pydicom writes, and those that it ships from real scanners."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image

import cuecheck
from cuecheck import InputError, load_images
from cuecheck.core.spec import InputSpec
from cuecheck.engine.loading import check_images

import helpers

SHIPPED = Path(pydicom.__file__).parent / "data" / "test_files"
SPEC = InputSpec((32, 32))
CT = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": 40.5, "WindowWidth": 401}


def save(name, value=500, kind=np.uint16, photometric="MONOCHROME2", bits=12, **tags):
    data = pydicom.Dataset()
    data.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    data.set_pixel_data(np.full((32, 32), value, kind), photometric, bits)
    data.update(tags)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    data.save_as(name, enforce_file_format=True)


def checked(source="d", **options):
    run = helpers.quiet_run()
    return check_images(load_images(source, **options), False, run.cache, run.progress)[0]


def grey(**options):
    return checked(**options).load([0], SPEC).images.mean().item()


@pytest.mark.parametrize(
    ("tags", "shown"),
    [
        ({}, 500 / 4095),
        ({"photometric": "MONOCHROME1"}, 1 - 500 / 4095),
        ({"value": 51, "kind": np.uint8, "bits": 8}, 0.2),
        (CT, 0.4),  # 0 HU, in a window from -160 to 240
        (CT | {"value": 4000}, 1),
        (CT | {"photometric": "MONOCHROME1"}, 0.6),
        (CT | {"WindowCenter": [40.5, 900], "WindowWidth": [401, 10]}, 0.4),
        (CT | {"value": -30, "kind": np.int16, "bits": 16, "RescaleIntercept": 0}, 0.25),
    ],
)
def test_rescale_window_and_inversion(tags, shown):
    save("d/x/a.dcm", **tags)
    assert grey() == pytest.approx(shown, abs=1e-5)


def test_a_lookup_table_or_a_stated_range_takes_the_windows_place():
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [3, 0, 8])
    table.add_new("LUTData", "US", [51, 102, 255])
    save("d/x/a.dcm", **CT, VOILUTSequence=[table])
    assert grey() == pytest.approx(0.2)
    assert grey(value_range=(-1000, 250)) == pytest.approx(0.8)


def test_a_scan_without_a_window_is_not_shown_as_flat_grey():
    Path("d/x").mkdir(parents=True)
    shutil.copy(SHIPPED / "CT_small.dcm", "d/x")
    with pytest.raises(InputError, match="State black and white"):
        checked()
    units = pydicom.dcmread(SHIPPED / "CT_small.dcm").pixel_array - 1024
    images = checked(value_range=(-160, 240)).load([0], InputSpec((128, 128))).images
    assert np.allclose(images[0, 0], ((units + 160) / 400).clip(0, 1), atol=1e-6)


@pytest.mark.parametrize("name", ["MR_small_RLE.dcm", "MR_small_jp2klossless.dcm"])
def test_compression_changes_no_pixel(name):
    Path("m.csv").write_text(f"path,label\n{SHIPPED / name},x\n{SHIPPED / 'MR_small.dcm'},x\n")
    first, second = checked("m.csv").load([0, 1], SPEC).images
    assert first.equal(second)
    assert first.std() > 0.1


def test_colour_is_kept_and_frames_are_refused():
    Path("m.csv").write_text(f"path,label\n{SHIPPED / 'SC_rgb_rle.dcm'},x\n")
    assert checked("m.csv").load([0], SPEC).images[0, :, 0, 0].tolist() == [1, 0, 0]
    Path("m.csv").write_text(f"path,label\n{SHIPPED / 'SC_rgb_rle_2frame.dcm'},x\n")
    with pytest.raises(InputError, match="a DICOM file of 2 frames"):
        checked("m.csv")


def test_the_patient_is_the_unit_whatever_the_files_are_called():
    for n, name in enumerate(["x/a.dcm", "x/IM0001", "y/1.2.840.5", "y/b.DCM"]):
        save(f"d/{name}", 100 * n, PatientID="pq"[n // 3])
    data = checked()
    assert (len(data), len(set(data.table["unit"]))) == (4, 2)
    assert data.notes == ("Each PatientID is a unit.",)
    assert cuecheck.scan("d", scans=["duplicates"], quiet=True).subject.data.units == 2


def test_a_table_finds_the_files_and_their_masks():
    save("images/a.dcm", PatientID="anonymous"), save("images/b.dcm", PatientID="anonymous")
    Image.fromarray(np.tri(32, dtype=np.uint8)).save("m.png")
    Path("m.csv").write_text("id,label,mask\na,x,m.png\nb,y,m.png\n")
    data = checked("m.csv")
    assert np.array_equal(data.masks([0], SPEC, "object")[0, 0], np.tri(32))
    assert len(set(data.table["unit"])) == 2


def test_without_pydicom_the_extra_is_named(monkeypatch):
    save("d/x/a.dcm")
    monkeypatch.setitem(sys.modules, "pydicom.pixels", None)
    with pytest.raises(InputError, match=r"cuecheck\[dicom\]"):
        load_images("d")
