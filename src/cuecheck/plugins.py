"""How cues, probes, scans, remedies and benchmarks make themselves known. It imports no torch.

A probe, scan, remedy or benchmark is a frozen dataclass. Its fields are its `--set` options,
described and bounded by `Annotated[type, pydantic.Field(...)]`, and its docstring explains it in
the report. A `Cue` gathers those of one family with their views and repairs.
"""

import dataclasses
import functools
import hashlib
import importlib
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from importlib import resources
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, TypeVar

from cuecheck.core.errors import InputError, brief
from cuecheck.results.views import CueView, ScanView


@dataclass(frozen=True)
class Cue:
    """A family of shortcuts, in one package.

    Its modules are only named, and imported when they are needed, so that a saved report can be
    drawn and a scan can run without torch.
    """

    package: str  # its `__name__`; the templates lie there too
    views: Mapping[str, CueView[Any]] = field(default_factory=dict)  # by probe
    scan_views: Mapping[str, ScanView[Any]] = field(default_factory=dict)  # by scan
    probes: Sequence[str] = ()  # the modules that register its probes
    scans: Sequence[str] = ()
    remedies: Sequence[str] = ()
    repairs: Sequence[str] = ()  # each a `Repair` for `auto` and `lle`, as "module:Class"
    # Outputs whose probability every pass records under these names. Each "module:function" takes
    # a model, and returns the output's index, or None if the model has no such class.
    watched_outputs: Mapping[str, str] = field(default_factory=dict)
    # A "module:function" that answers without this family's cue, to check a model on unlabelled
    # images. It takes the model, a remedy's context and image sets, and returns each set's
    # [N, outputs] probabilities, or raises `UnmetNeedError`.
    teacher: str | None = None


class Need(StrEnum):
    GRADIENTS = "gradients"
    FEATURES = "features"  # a last linear layer, and what goes into it


@dataclass(frozen=True)
class Plugin:
    name: str
    revision: int  # raised whenever the same inputs would give other numbers
    build: type[Any]

    @property
    def kind(self) -> str:
        if hasattr(self.build, "make"):
            return "benchmark"
        if hasattr(self.build, "examine"):
            return "scan"
        return "probe" if hasattr(self.build, "measure") else "remedy"


CUES: dict[str, Cue] = {}  # by package
REGISTRY: dict[str, Plugin] = {}  # probes and remedies, whose settings one command may mix
# A benchmark may be named after the probe that reads it.
REGISTRIES = {"probe": REGISTRY, "remedy": REGISTRY, "benchmark": {}, "scan": {}}

Build = TypeVar("Build", bound=type[Any])


def register(name: str, *, revision: int) -> Callable[[Build], Build]:
    """Makes a class known as a probe, a scan, a remedy or a benchmark, by its methods."""

    def add(build: Build) -> Build:
        plugin = Plugin(name, revision, build)
        known = REGISTRIES[plugin.kind]
        if name in known:
            raise InputError(
                f"'{name}' is already registered by {known[name].build.__module__}, so "
                f"{build.__module__} cannot have it too. Rename one, or uninstall its package."
            )
        known[name] = plugin
        return build

    return add


def register_cue(cue: Cue) -> None:
    """Makes a family known. Call it from the family's `__init__.py`."""
    CUES[cue.package] = cue


def cues() -> list[Cue]:
    """Every family, built in or installed."""
    _import_below("cuecheck.cues")
    _import_entry_points()
    return list(CUES.values())


def plugins(kind: str) -> dict[str, Plugin]:
    """Every "probe", "scan", "remedy" or "benchmark", by name."""
    if kind == "benchmark":
        _import_below("cuecheck.synthetic")
    elif kind == "remedy":
        _import_below("cuecheck.remedies")
        importlib.import_module("cuecheck.workflows.mitigation.auto")  # it runs audits
    for cue in cues():
        modules = {"probe": cue.probes, "scan": cue.scans, "remedy": cue.remedies}
        for module in modules.get(kind, ()):
            _load(f"{cue.package}.{module}")
    for plugin in REGISTRY.values():
        if lacking := _lacking(plugin):
            raise InputError(
                f"The plug-in '{plugin.name}' of {plugin.build.__module__} has no {lacking}. "
                "Add that, or uninstall the package that provides it."
            )
    known = REGISTRIES[kind]
    return {name: plugin for name, plugin in sorted(known.items()) if plugin.kind == kind}


def repair_classes() -> list[Any]:
    """The class of every family's `Repair`s."""
    return [_load(f"{cue.package}.{name}") for cue in cues() for name in cue.repairs]


def teachers() -> list[Any]:
    """The function of every family that has a `teacher`."""
    return [_load(f"{cue.package}.{cue.teacher}") for cue in cues() if cue.teacher]


def view_of(probe: str) -> CueView[Any]:
    """The probe's view, or the plain one if it has none or is no longer installed."""
    return next((cue.views[probe] for cue in cues() if probe in cue.views), CueView())


def scan_view_of(scan: str) -> ScanView[Any]:
    return next((cue.scan_views[scan] for cue in cues() if scan in cue.scan_views), ScanView(scan))


def template_of(name: str) -> str | None:
    """The template of that probe or scan, as `PACKAGE:FILE`, if it has one."""
    owners = (cue.package for cue in cues() if name in (*cue.views, *cue.scan_views))
    file = f"{name}.html"
    return next(
        (f"{p}:{file}" for p in owners if resources.files(p).joinpath(file).is_file()), None
    )


@functools.cache
def _import_below(name: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(name).__path__):
        importlib.import_module(f"{name}.{module.name}")


@functools.cache
def _import_entry_points() -> None:
    for entry in installed():
        _load(entry.value)


def _load(name: str) -> Any:
    """The module, or the `module:attribute`, of that name."""
    module, _, attribute = name.partition(":")
    try:
        loaded = importlib.import_module(module)
        return getattr(loaded, attribute) if attribute else loaded
    except Exception as error:
        if module.startswith("cuecheck."):
            raise
        raise InputError(
            f"The plug-in {name} fails to load ({brief(error)}). "
            "Update or uninstall the package that provides it."
        ) from error


def _lacking(plugin: Plugin) -> str | None:
    """The first part of a probe or remedy whose absence would end a command in a traceback."""
    build = plugin.build
    parts = {
        "@dataclass(frozen=True)": dataclasses.is_dataclass(build),
        "method 'measure' or 'apply'": hasattr(build, "measure") or hasattr(build, "apply"),
        "method 'check'": plugin.kind == "probe" or hasattr(build, "check"),
        "class variable 'needs'": hasattr(build, "needs"),
    }
    return next((part for part, present in parts.items() if not present), None)


def spelled(name: str) -> str:
    """A plug-in's name, however it was typed."""
    return name.strip().casefold().replace("_", "-").replace("color", "colour")


def description(plugin: Plugin) -> str:
    return inspect.cleandoc(plugin.build.__doc__ or "")


def installed() -> list[EntryPoint]:
    return sorted(entry_points(group="cuecheck.plugins"), key=lambda entry: entry.value)


def source_digest(entry: EntryPoint) -> str:
    """Of its package's version, and of the module that it names or all below that package."""
    digest = hashlib.sha256(f"{entry.value} {entry.dist and entry.dist.version}".encode())
    with suppress(Exception):  # whatever stops it being found is told when it is loaded
        spec = importlib.util.find_spec(entry.module)
        assert spec
        folders = spec.submodule_search_locations or ()
        files = sorted(file for folder in folders for file in Path(folder).rglob("*.py"))
        for file in files or [Path(str(spec.origin))]:
            digest.update(file.read_bytes())
    return digest.hexdigest()
