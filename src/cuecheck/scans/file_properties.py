"""The `file-properties` scan."""

import functools
import io
import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from cuecheck.core.files import Arrays
from cuecheck.evidence.scanning.features import categories, numbers
from cuecheck.evidence.scanning.judging import Tolerance, frequency_audit, offer
from cuecheck.evidence.scanning.survey import Offer, Survey
from cuecheck.evidence.scanning.views import Header, Views
from cuecheck.plugins import register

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

    def examine(self, survey: Survey, described: Arrays) -> Offer:
        features = categories(dict(zip(_KINDS, described["kinds"].T, strict=True)))
        features += numbers(_NUMBERS, described["numbers"], resolution=1e-3)
        found = offer(survey, features, self.tolerance)
        return replace(found, audit=frequency_audit(found.result))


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
