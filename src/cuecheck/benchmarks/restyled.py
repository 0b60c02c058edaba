"""What the benchmarks that restyle the user's images share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field
from torch import Tensor

from cuecheck.benchmarks import sources
from cuecheck.benchmarks.made import (
    MadeImages,
    Rendered,
    carried,
    numbered,
    read,
    values_of,
)
from cuecheck.benchmarks.record import Split
from cuecheck.benchmarks.settings import Columns, MaskValues, Side
from cuecheck.core.errors import InputError
from cuecheck.core.table import Table
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import Index
from cuecheck.data.stimuli import TEXTURE_LABEL
from cuecheck.learned.style.settings import Pending
from cuecheck.runtime.progress import Progress
from cuecheck.runtime.run import Run


@dataclass(frozen=True)
class OwnData:
    data: Annotated[Path | None, Field(description="Class folders or a manifest.")] = None
    columns: Columns = ()
    mask_values: MaskValues = ""
    size: Side = None

    def splits(self, owner: str) -> dict[Split, ImageSet]:
        if self.data is None:
            raise InputError(f"{owner} is made from your own images. Add --set {owner}.data=DATA.")
        return sources.read_splits(Path(self.data), self.columns, self.mask_values)


def run_for(seed: int, progress: Progress | None) -> Run:
    run = Run(seed=seed, quiet=True, keep_pixels=False)
    run.progress = progress or run.progress
    return run


def restyled(
    data: ImageSet,
    rows: Index,
    styles: Callable[[Table], Tensor],
    transfer: Pending,
    shape: tuple[int, int],
    run: Run,
    *,
    seed: int,
    identity: object,
    textures: Mapping[str, list[str]] | None = None,
) -> MadeImages:
    """`data`'s `rows`, which may repeat, each under the style that `styles` gives its new row."""
    chosen = data.select(rows)
    table = numbered(chosen.table["label"], seed).with_columns(content=rows, **carried(chosen))

    def render(part: Table) -> Rendered:
        images, masks = read(data, part["content"], shape)
        return transfer()(images.to(run.device), styles(part).to(run.device)).cpu(), masks

    attributes = {n: values_of(chosen, n) for n in data.attribute_values if n != TEXTURE_LABEL}
    return MadeImages(
        data.source,
        data.class_names,
        table,
        shape,
        render,
        masks=data.mask_names,
        attributes={**attributes, **(textures or {})},
        identity=identity,
    )
