"""What to audit, where to put it, and the record of where and how it ran."""

import math
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import PIL
import torch

from cuecheck.core.errors import InputError, choices
from cuecheck.core.files import printable
from cuecheck.core.version import __version__
from cuecheck.data.imageset import ImageSet
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import plugins, spelled
from cuecheck.probing.probe import Probe
from cuecheck.results.record import Environment, Plan
from cuecheck.workflows.catalogue import is_quick
from cuecheck.workflows.settings import build, group_settings

DEFAULT, ALL = "default", "all"
_BARS = {"tolerance", "margin"}

_WEIGHT_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}


@dataclass
class Request:
    """The options of one audit. Making one builds the probes and checks their settings."""

    probes: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    out: Path | None = None
    only_present_classes: bool = False
    overwrite: bool = False
    command: Sequence[str] | None = None  # names the model and data, for the report to suggest
    allow: Sequence[str] = ()
    no_images: bool = False
    brief: bool = False  # one of many, whose model and images have been announced
    answered: bool = True  # whether to fold the findings into one answer, which takes more passes
    heat_maps: bool = True
    thorough: bool = False
    sparing: bool = False  # whether named probes spare the model, as the default audit's do
    budget: float | None = None  # minutes

    def __post_init__(self) -> None:
        if self.budget is not None and not 0 < self.budget < math.inf:
            raise InputError(f"--budget takes minutes above 0, as in 5 or 0.5, not {self.budget}.")
        known = plugins("probe")
        settings = group_settings(self.settings)
        named = [spelled(name) for name in self.probes]
        for name in named:
            if name not in (*known, DEFAULT, ALL):
                raise InputError(
                    f"There is no probe '{name}'. {choices(name, [*known, DEFAULT, ALL])}"
                )
        # A tolerance may stand in a shared plan, but any other setting asks for its probe.
        self.asked = {*named, *(name for name in settings if settings[name].keys() - _BARS)}
        suite = not named or DEFAULT in named or ALL in named
        self.plugins = {
            name: plugin
            for name, plugin in known.items()
            if name in named or (suite and (ALL in named or name in self.asked or is_quick(plugin)))
        }
        self.left_out = {
            name: getattr(plugin.build, "why_not_default", "It is slow")
            for name, plugin in known.items()
            if suite and name not in self.plugins
        }
        for name in settings.keys() & (self.asked - self.plugins.keys()):
            raise InputError(
                f"There are settings for {name}, which is not run. Add --probe {name}."
            )
        self.given = [(probe, name) for probe, names in settings.items() for name in names]
        built = {name: build(known[name], given) for name, given in settings.items()}
        self.built: dict[str, Probe] = {
            name: built.get(name) or build(plugin, {}) for name, plugin in self.plugins.items()
        }
        kept = {spelled(cue) for entry in self.allow for cue in entry.split(",")}
        for name, probe in self.built.items():
            if hasattr(probe, "allowing"):  # its cue overlaps those of other probes
                self.built[name] = probe.allowing(kept)
        for name, probe in self.built.items():
            if self.thorough and getattr(probe, "thorough", False) is None:  # its own setting wins
                self.built[name] = replace(probe, thorough=True)  # type: ignore[type-var]
            unasked = self.by_default(name) or (self.sparing and name not in settings)
            if unasked and not self.thorough and hasattr(probe, "sparing"):
                self.built[name] = replace(probe, sparing=True)  # type: ignore[type-var]

    def names(self, name: str) -> bool:
        """Whether the probe itself was named, which a setting for it does not do."""
        return bool({name, ALL} & {spelled(probe) for probe in self.probes})

    def by_default(self, name: str) -> bool:
        """Whether the probe is here only because the default audit has it."""
        return not {name, ALL} & {*self.asked, *(probe for probe, _ in self.given)}

    def allowed(self, data: ImageSet) -> list[str]:
        """Returns the cues of `--allow`, each the name of a probe, an attribute or a region."""
        sets = [data] if data.trained_on is None else [data, data.trained_on]
        cues = [*plugins("probe")]
        cues += [name for one in sets for name in (*one.attribute_values, *one.mask_names)]
        known = {spelled(cue): cue for cue in cues}
        typed = [cue for entry in self.allow for cue in entry.split(",") if cue.strip()]
        # `PROBE:KIND` allows one of a probe's findings, which the probe itself checks.
        owners = tuple(
            f"{name}:" for name, p in plugins("probe").items() if hasattr(p.build, "allowed")
        )
        kinds = {spelled(cue) for cue in typed if spelled(cue).startswith(owners)}
        for cue in typed:
            if spelled(cue) not in (*known, *kinds):
                raise InputError(
                    f"--allow {cue} names no cue, attribute or region. "
                    f"{choices(cue, known.values())}"
                )
        wanted = {spelled(cue) for cue in typed}
        wanted |= {n for n, p in self.built.items() if wanted & {*getattr(p, "allowed_by", ())}}
        return sorted({cue for cue in cues if spelled(cue) in wanted} | kinds)


def environment(
    model: Classifier, request: Request, plan: Plan, run: Run, inference: str, *, mixed: bool
) -> Environment:
    """Records where and how the audit ran, and what the user gave."""
    weights = next(model.parameters(), torch.empty(0))
    return Environment(
        versions={
            "cuecheck": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "pillow": PIL.__version__,
        },
        device=str(run.device),
        precision=run.scoring_precision if mixed else _WEIGHT_TYPES.get(weights.dtype, "fp32"),
        inference=inference,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        command=None if request.command is None else [printable(part) for part in request.command],
        given_probes=list(request.probes),
        given_settings={
            f"{probe}.{name}": plan.probes[probe].settings[name]
            for probe, name in request.given
            if probe in plan.probes
        },
    )
