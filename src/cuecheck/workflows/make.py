"""Make a benchmark from its name and settings, and save any benchmark."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cuecheck.core.errors import InputError, choices
from cuecheck.core.files import printable
from cuecheck.core.locks import locked
from cuecheck.data.imageset import ImageSet
from cuecheck.data.pooling import values_of
from cuecheck.engine.progress import Progress
from cuecheck.plugins import plugins
from cuecheck.synthetic.benchmark import Benchmark, BenchmarkRecord, Group, SplitRecord
from cuecheck.synthetic.slabs import CLASSES, SlabSets
from cuecheck.synthetic.writing import has_sources, write_benchmark, write_vectors
from cuecheck.workflows.settings import build, group_settings, plan_of


def run_make(
    name: str,
    folder: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    overwrite: bool = False,
    quiet: bool = False,
) -> BenchmarkRecord:
    """Makes and saves a benchmark. `settings` are those of --set, with dotted names."""
    known = plugins("benchmark")
    if name not in known:
        raise InputError(f"There is no benchmark '{name}'. {choices(name, known)}")
    grouped = group_settings(settings or {}, kind="benchmark")
    for other in sorted(grouped.keys() - {name}):
        raise InputError(
            f"{other}.{next(iter(grouped[other]))} is not a setting of {name}. "
            f"Leave it out, or make {other}."
        )
    recipe = build(known[name], grouped.get(name, {}))
    with locked(Path(folder).expanduser()):
        made = recipe.make(seed, Progress(quiet))
        return save_benchmark(made, folder, overwrite=overwrite, quiet=quiet)


def save_benchmark(
    made: Benchmark | SlabSets,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    quiet: bool = True,
) -> BenchmarkRecord:
    with locked(home := Path(folder).expanduser()):
        if isinstance(made, SlabSets):
            record = _slabs_record(made)
            write_vectors(made.splits, record, home, overwrite)
        else:
            record = record_of(made)
            write_benchmark(made, record, home, overwrite, Progress(quiet))
    return record


def record_of(made: Benchmark) -> BenchmarkRecord:
    plugin = next(one for one in plugins("benchmark").values() if one.build is type(made.recipe))
    plan = plan_of(plugin, made.recipe, made.inputs)
    attributes = [cue.attribute for cue in made.planted if cue.attribute]
    record = BenchmarkRecord(
        benchmark=plugin.name,
        revision=plan.revision,
        seed=made.seed,
        settings=plan.settings,
        inputs=plan.files,
        size=made.shape,
        classes=list(next(iter(made.splits.values())).class_names),
        planted=list(made.planted),
        splits={split: _split_record(data, attributes) for split, data in made.splits.items()},
        clean=bool(made.clean),
        files=[],
        notes=[printable(note) for note in made.notes],
    )
    if made.stamp is not None:
        record.files.append("stamp.png")
    if has_sources(made):
        record.files.append("sources.csv")
    # As it will be read back, so that a repeated command compares equal.
    return BenchmarkRecord.model_validate_json(record.to_json())


def _slabs_record(made: SlabSets) -> BenchmarkRecord:
    plugin = plugins("benchmark")["slabs"]
    splits = {}
    for split, vectors in made.splits.items():
        counts = Counter(CLASSES[label] for label in vectors.labels)
        groups = [Group(label=name, attributes={}, images=counts[name]) for name in CLASSES]
        splits[split] = SplitRecord(images=len(vectors.labels), masks=[], groups=groups)
    return BenchmarkRecord(
        benchmark=plugin.name,
        revision=plugin.revision,
        seed=made.seed,
        settings=plan_of(plugin, made.recipe).settings,
        inputs={},
        size=(1, made.recipe.dimensions),
        classes=list(CLASSES),
        planted=made.planted,
        splits=splits,
        clean=False,
        files=["train.npz", "val.npz", "test.npz"],
        notes=[],
    )


def _split_record(data: ImageSet, attributes: list[str]) -> SplitRecord:
    labels = [data.class_names[label] for label in data.table["label"]]
    counts = Counter(zip(labels, *(values_of(data, name) for name in attributes), strict=True))
    groups = [
        Group(label=label, attributes=dict(zip(attributes, values, strict=True)), images=count)
        for (label, *values), count in sorted(counts.items())
    ]
    return SplitRecord(images=len(data), masks=list(data.mask_names), groups=groups)
