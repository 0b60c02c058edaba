"""The `noise` and `file-properties` scans."""

import functools
import io
import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image
from scipy import fft

from cuecheck.core.files import Arrays
from cuecheck.plugins import register
from cuecheck.scanning import SIDE
from cuecheck.scanning.judging import (
    Tolerance,
    audit_of_flagged,
    categories,
    numbers,
    predict_labels,
)
from cuecheck.scanning.survey import PLANES, Header, ScanFinding, Survey, Views

_MEASURES = ("grain in {}", "least grain in {}", "sharpness of {}", "JPEG blockiness of {}")
_DETAILS = {"coarse": (1, 2), "medium": (3, 5), "fine": (6, 9)}  # sums of a block's frequencies
_NAMES = (
    *(measure.format(plane) for measure in _MEASURES for plane in PLANES),
    *(f"{detail} detail lost to JPEG" for detail in _DETAILS),
)
_FLOOR = 0.1  # levels, so that a flat patch has a logarithm

_STEPS = np.arange(SIDE - 1)
_SEAMS = _STEPS % 8 == 7
# Each column averages the steps inside one JPEG block; the last, those between blocks.
_POOL = np.stack([*((k == _STEPS // 8) & ~_SEAMS for k in range(SIDE // 8)), _SEAMS], 1)
_POOL = (_POOL / _POOL.sum(0)).astype(np.float32)

# JPEG rounds a block's faint cosines to zero, and later, finer saving leaves them there.
_BLOCK_DCT = np.kron(np.eye(SIDE // 8), fft.dct(np.eye(8), axis=0, norm="ortho")).astype(np.float32)
_ORDER = np.add.outer(np.arange(SIDE) % 8, np.arange(SIDE) % 8).ravel()
_BANDS = np.stack([np.isin(_ORDER, range(low, high + 1)) for low, high in _DETAILS.values()], 1)
_BANDS = (_BANDS / _BANDS.sum(0)).astype(np.float32)

_KINDS = (
    "format",
    "size",
    "JPEG quality",
    "camera",
    "colour mode",
    "JPEG chroma sampling",
    "JPEG encoding",
    "colour profile",
)
_NUMBERS = ("width", "height", "aspect ratio", "JPEG coarseness")


@register("noise", revision=1)
@dataclass(frozen=True)
class NoiseScan:
    """Predicts the label from grain, sharpness and JPEG blocks alone, at full resolution.

    A sensor, a resize or an earlier compression leaves these traces behind, even when every file
    has since been saved alike. Some subjects, such as fur and foliage, have a grain of their own,
    so a difference may be natural.
    """

    tolerance: Tolerance = 0.1

    def describe(self, views: Views) -> Arrays:
        down = np.diff(views.patches, axis=2)
        # The difference in both directions cancels smooth shading and straight edges.
        grain = _POOL.T @ (np.abs(np.diff(down, axis=3)) @ _POOL)
        blocks = grain[:, :, :-1, :-1].reshape(*grain.shape[:2], -1)
        steps = np.abs(down, out=down) @ np.full(SIDE, 1 / SIDE, np.float32) @ _POOL
        level, slope = np.log(blocks.mean(2) + _FLOOR), np.log(steps[..., :-1].mean(2) + _FLOOR)
        seams = (grain[:, :, -1, :-1].mean(2) + grain[:, :, :-1, -1].mean(2)) / 2
        blockiness = np.log(seams + _FLOOR) - level + np.log(steps[..., -1] + _FLOOR) - slope
        columns = [level, np.log(blocks.min(2) + _FLOOR), level - slope, blockiness]
        cosines = np.abs(_BLOCK_DCT @ (views.patches[0] @ _BLOCK_DCT.T)).reshape(-1, SIDE**2)
        zero, faint = (((cosines < limit).astype(np.float32) @ _BANDS).T for limit in (1, 6))
        columns.append(zero / (faint + 0.01))
        return {"numbers": views.mean_of_patches(np.concatenate(columns).T)}

    def examine(self, survey: Survey, described: Arrays) -> ScanFinding:
        found = predict_labels(survey, numbers(_NAMES, described["numbers"]), self.tolerance)
        return replace(found, audit=audit_of_flagged("frequency", found.result))


@register("file-properties", revision=1)
@dataclass(frozen=True)
class FilePropertiesScan:
    """Predicts the label from each file's size, shape, format, JPEG settings and camera alone.

    A model never sees these properties, but it sees their traces: blur from resizing, blocks from
    compression and a camera's noise. The properties differ by class when the classes came from
    different sources.
    """

    tolerance: Tolerance = 0.1

    def describe(self, views: Views) -> Arrays:
        kinds, values = zip(*(_properties(view.header) for view in views.each), strict=True)
        # Objects, since most images share their few strings.
        return {"kinds": np.array(kinds, object), "numbers": np.array(values, np.float32)}

    def examine(self, survey: Survey, described: Arrays) -> ScanFinding:
        features = categories(dict(zip(_KINDS, described["kinds"].T, strict=True)))
        features += numbers(_NUMBERS, described["numbers"], resolution=1e-3)
        found = predict_labels(survey, features, self.tolerance)
        return replace(found, audit=audit_of_flagged("frequency", found.result))


@functools.lru_cache(4096)
def _properties(header: Header) -> tuple[tuple[str, ...], tuple[float, ...]]:
    tables = header.tables
    kinds = (
        header.format,
        f"{header.width}×{header.height}",
        jpeg_quality(tables[0]) if tables else "",
        header.camera,
        header.mode,
        header.sampling,
        ("progressive" if header.progressive else "baseline") if tables else "",
        "embedded" if header.profile else "",
    )
    coarseness = max(sum(tables[0]) / 64, 1) if tables else 1
    sizes = header.width, header.height, header.width / header.height, coarseness
    return kinds, tuple(map(math.log, sizes))


@functools.lru_cache(4096)
def jpeg_quality(table: tuple[int, ...]) -> str:
    """The libjpeg quality that gives this brightness table, or the nearest and a checksum."""
    standard = _standard_tables()
    if table in standard:
        return str(standard[table])
    nearest = min(standard, key=lambda known: abs(sum(known) - sum(table)))
    return f"near {standard[nearest]} (tables {zlib.crc32(repr(table).encode()):08x})"


@functools.cache
def _standard_tables() -> dict[tuple[int, ...], int]:
    tables = {}
    for quality in range(1, 101):
        Image.new("L", (1, 1)).save(file := io.BytesIO(), "JPEG", quality=quality)
        saved: Any = Image.open(file)
        tables[tuple(saved.quantization[0])] = quality
    return tables
