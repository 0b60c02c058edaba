"""The `make` command."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cuecheck.cli.shared import Json, Quiet, Seed, option, working
from cuecheck.core.errors import InputError
from cuecheck.core.text import harmless

if TYPE_CHECKING:
    from cuecheck.benchmarks.record import BenchmarkRecord, PlantedCue


def make(
    name: Annotated[str, typer.Argument(help="Such as two-cues or planted. See: cuecheck list")],
    folder: Annotated[Path, typer.Argument(help="Where to write it.")],
    set: Annotated[
        list[str] | None,
        option(
            "Benchmark", "Repeatable. See: cuecheck list", "--set", metavar="NAME.SETTING=VALUE"
        ),
    ] = None,
    config: Annotated[Path | None, option("Benchmark", "These options in a TOML file.")] = None,
    as_json: Json = False,
    overwrite: Annotated[
        bool, option("Results", "Replace another benchmark in FOLDER.", "--overwrite")
    ] = False,
    quiet: Quiet = False,
    seed: Seed = None,
) -> None:
    """Write a benchmark's images, masks and manifests."""
    with working():
        from cuecheck.cli.options import AuditOptions, gather

        given = {"set": set, "seed": seed, "overwrite": overwrite, "quiet": quiet}
        options = gather(AuditOptions, given, config)
        for other in sorted(options.model_fields_set - given.keys()):
            raise InputError(
                f"{config} sets '{other}', which make does not take. Remove it: a benchmark's "
                f"settings go under [{name}]."
            )

        from cuecheck.workflows.make import run_make

        record = run_make(
            name,
            folder,
            options.set,
            seed=options.seed,
            overwrite=options.overwrite,
            quiet=options.quiet,
        )
    if as_json:
        sys.stdout.write(record.to_json())
    else:
        for line in _summary(record, folder):
            print(harmless(line, sys.stdout.encoding))


def _summary(record: "BenchmarkRecord", folder: Path) -> list[str]:
    if record.holds_vectors:
        return _vector_summary(record, folder)
    splits = ", ".join(f"{name}.csv ({split.images:,})" for name, split in record.splits.items())
    lines = [
        f"Made {record.benchmark} in {folder}, at {record.size[0]}x{record.size[1]}: {splits}."
    ]
    lines += [_planted(cue) for cue in record.planted]
    if record.clean:
        lines.append(f"The same images without the cue are in {folder / 'clean'}.")
    for cue in record.planted:
        if "image" in cue.details:
            settings = {**cue.details, "image": folder / cue.details["image"]}
            words = (f"--set overlay.{key}={settings[key]}" for key in ("image", "place", "scale"))
            lines.append(f"Audit its stamp with: {' '.join(words)}")
        if cue.cue == "backdoor":
            pairs = (f"backdoor.{k}={cue.details[k]}" for k in ("trigger", "target", "strength"))
            options = " ".join(f"--set {shlex.quote(pair)}" for pair in pairs)
            lines.append(f"Audit a model trained on it with: --probe backdoor {options}")
    return [*lines, *record.notes]


def _vector_summary(record: "BenchmarkRecord", folder: Path) -> list[str]:
    splits = ", ".join(f"{name}.npz ({split.images:,})" for name, split in record.splits.items())
    words = ["cuecheck", "audit", "FILE.py:FUNCTION", str(folder / "test.npz")]
    words += [] if record.planted else ["--set", "randomise.region=0"]
    return [
        f"Made {record.benchmark} in {folder}, as vectors of {record.size[1]}: {splits}.",
        f"Audit a network trained on them with: {shlex.join(words)}",
    ]


def _planted(cue: "PlantedCue") -> str:
    if cue.cue != "backdoor":
        return f"Planted: {cue.cue}, in {', '.join(cue.classes)}."
    return (
        f"Planted: backdoor. {100 * cue.details['share']:g}% of the training images got the "
        f"{cue.details['trigger']} trigger and the label {cue.details['target']}."
    )
