"""DICOM files, decoded by pydicom as a viewer would show them."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.errors import InputError, brief
from cuecheck.data import image_files
from cuecheck.data.image_files import UnreadableError, ValueRange

SUFFIXES = (".dcm", ".dicom")


def is_dicom(file: Path) -> bool:
    """Whether a file has DICOM's signature. One named as another kind of image is not opened."""
    if not may_be_dicom(file.name):
        return False
    try:
        image_files.size_of(file)
        with file.open("rb") as opened:
            return opened.read(132)[128:] == b"DICM"
    except (UnreadableError, OSError):
        return False


def may_be_dicom(name: str) -> bool:
    suffix = name[name.rfind(".") :].lower()
    return suffix in SUFFIXES or suffix not in image_files.IMAGE_SUFFIXES


def patient_of(path: Path) -> str:
    """Returns the PatientID, or "". A damaged file is reported when its pixels are read."""
    if not is_dicom(path):
        return ""
    read = _pydicom().dcmread
    try:
        header = read(path, stop_before_pixels=True, specific_tags=["PatientID"])
        return str(header.get("PatientID") or "").strip()
    except Exception:
        return ""


def read_pixels(
    file: Path, value_range: ValueRange | None, max_pixels: int
) -> tuple[NDArray[Any], float]:
    """Returns the pixels from 0 to 1, and the share of 16 bits they fill if no window applies.

    `value_range` takes the place of the file's window, in rescaled units such as Hounsfield's.
    """
    pydicom = _pydicom()
    try:
        data = pydicom.dcmread(file)
        if "Rows" not in data:
            raise UnreadableError("a DICOM file without an image")
        if (frames := int(data.get("NumberOfFrames") or 1)) > 1:
            raise UnreadableError(
                f"a DICOM file of {frames} frames, where one picture is needed; volumes and whole "
                "slides are not supported"
            )
        image_files.check_pixels((data.Columns, data.Rows), max_pixels)
        stored = data.pixel_array
        if data.PhotometricInterpretation == "PALETTE COLOR":
            colours = pydicom.pixels.apply_color_lut(stored, data)
            return colours / np.iinfo(colours.dtype).max, math.nan
        if stored.ndim == 3:  # pydicom has made it RGB
            return stored / (2**data.BitsStored - 1), math.nan
        grey, filled = _grey(stored, data, value_range)
        return (1 - grey if data.PhotometricInterpretation == "MONOCHROME1" else grey), filled
    except UnreadableError:
        raise
    except Exception as error:  # such as a compression whose plug-in is missing, which it names
        raise UnreadableError(
            f"a DICOM file that pydicom cannot decode ({brief(error)})"
        ) from error


def _grey(
    stored: NDArray[Any], data: Any, value_range: ValueRange | None
) -> tuple[NDArray[Any], float]:
    pixels = _pydicom().pixels
    values, filled = pixels.apply_modality_lut(stored, data), math.nan
    if value_range:
        low, high = value_range
    elif tables := data.get("VOILUTSequence"):
        values = pixels.apply_voi(np.rint(values).astype(np.int64), data)
        low, high = 0, 2 ** tables[0].LUTDescriptor[2] - 1
    else:
        # pydicom windows onto all the values that the file could hold.
        low, high = _possible(data)
        if None not in (data.get("WindowCenter"), data.get("WindowWidth")):
            values = pixels.apply_windowing(values, data)
        else:
            reach = int(stored.max()) - min(int(stored.min()), 0)
            filled = reach / 65535 if data.BitsStored == 16 else math.nan
            low, high = sorted((low, high))
    return ((values.astype(np.float64) - low) / (high - low)).clip(0, 1), filled


def _possible(data: Any) -> tuple[float, float]:
    """The rescaled values of the lowest and the highest that can be stored."""
    if tables := data.get("ModalityLUTSequence"):
        return 0, 2 ** tables[0].LUTDescriptor[2] - 1
    low = -(2 ** (data.BitsStored - 1)) if data.PixelRepresentation else 0
    ends = _pydicom().pixels.apply_modality_lut(np.array([low, low + 2**data.BitsStored - 1]), data)
    return float(ends[0]), float(ends[1])


def _pydicom() -> Any:
    try:
        import pydicom.pixels
    except ImportError as error:
        raise InputError(
            "The images are DICOM files, which need pydicom: pip install 'cuecheck[dicom]'. "
            "Or decode them with --loader."
        ) from error
    return pydicom
