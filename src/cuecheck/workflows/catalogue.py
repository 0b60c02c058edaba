"""Every plug-in and shared setting, and the catalogue of them."""

import dataclasses
import typing
from typing import Any, Literal

from pydantic.fields import FieldInfo

from cuecheck.models.builtin import BUILTIN
from cuecheck.plugins import REGISTRY, Plugin, description, plugins
from cuecheck.training.schedule import TRAIN
from cuecheck.workflows.mitigation.search import DOMAINS

_GROUPS = {"probe": "probes", "scan": "scans", "remedy": "remedies", "benchmark": "benchmarks"}


def catalogue() -> dict[str, Any]:
    """What `cuecheck list` shows."""
    listed: dict[str, Any] = {
        group: {
            name: {"description": description(plugin), "settings": _describe_settings(plugin)}
            for name, plugin in plugins(kind).items()
        }
        for kind, group in _GROUPS.items()
    }
    for name, entry in listed["probes"].items():
        entry["quick"] = is_quick(REGISTRY[name])
    models = {f"builtin:{name}": build.__doc__ for name, build in BUILTIN.items()}
    shared = {
        plugin.name: {"description": description(plugin), "settings": _describe_settings(plugin)}
        for plugin in (TRAIN, DOMAINS)
    }
    return {**listed, **shared, "models": models}


def is_quick(plugin: Plugin) -> bool:
    return bool(getattr(plugin.build, "quick", True))


def _describe_settings(plugin: Plugin) -> list[dict[str, Any]]:
    """Each setting's name, default, allowed values and meaning."""
    hints = typing.get_type_hints(plugin.build, include_extras=True)
    described = []
    for field in dataclasses.fields(plugin.build):
        info = FieldInfo.from_annotation(hints[field.name])
        options = (info.annotation, *typing.get_args(info.annotation))
        literal = next((o for o in options if typing.get_origin(o) is Literal), None)
        described.append(
            {
                "name": f"{plugin.name}.{field.name}",
                "default": None if field.default is dataclasses.MISSING else field.default,
                "choices": list(typing.get_args(literal)),
                "description": info.description or "",
            }
        )
    return described
