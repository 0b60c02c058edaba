"""Building plug-ins from users' settings. It imports no torch."""

import dataclasses
import hashlib
import typing
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from cuecheck.core.errors import InputError, choices
from cuecheck.core.files import printable
from cuecheck.plugins import Plugin, plugins, spelled
from cuecheck.results.record import ProbePlan


def as_list(names: Sequence[str] | None) -> list[str]:
    """Lets a Python caller give one name in place of a list."""
    return [names] if isinstance(names, str) else list(names or ())


def group_settings(
    settings: Mapping[str, Any], kind: str = "probe", more: Collection[str] = ()
) -> dict[str, dict[str, Any]]:
    """Groups settings by owner: {"train.steps": 9} becomes {"train": {"steps": 9}}."""
    known = [*plugins(kind), *more]
    grouped: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        owner, _, name = key.partition(".")
        owner = spelled(owner)
        if owner not in known or not (name or isinstance(value, Mapping)):
            raise InputError(
                f"The setting '{key}' is not of the form {kind.upper()}.NAME. "
                f"{choices(owner, known) if owner not in known else 'See: cuecheck list'}"
            )
        for field, given in ({name: value} if name else value).items():
            grouped.setdefault(owner, {})[field.replace("-", "_")] = given
    return grouped


def build(plugin: Plugin, settings: Mapping[str, Any]) -> Any:
    """Makes an instance of the plug-in from settings given as text or as values."""
    hints = typing.get_type_hints(plugin.build, include_extras=True)
    plain = typing.get_type_hints(plugin.build)
    fields = [field.name for field in dataclasses.fields(plugin.build)]
    values = {}
    for name, given in settings.items():
        if name not in fields:
            raise InputError(f"{plugin.name} has no setting '{name}'. {choices(name, fields)}")
        try:
            values[name] = TypeAdapter(hints[name]).validate_python(_shaped(given, plain[name]))
        except ValidationError as error:
            raise InputError(
                f"{plugin.name}.{name} cannot be '{given}'. {error.errors()[0]['msg']}."
            ) from error
    for field in dataclasses.fields(plugin.build):
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.init and field.name not in values:
            key = f"{plugin.name}.{field.name}"
            raise InputError(f"{key} has no default. Add --set {key}=VALUE.")
    paths = {name: path.expanduser() for name, path in values.items() if isinstance(path, Path)}
    return plugin.build(**{**values, **paths})


def _shaped(given: Any, hint: Any) -> Any:
    """Lists are comma-separated on the command line, and real lists in Python and TOML."""
    if typing.get_origin(hint) is tuple:
        parts = given if isinstance(given, list | tuple) else str(given).split(",")
        return tuple(str(part).strip() for part in parts if str(part).strip())
    if hint is str:
        return ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    return given


def plan_of(plugin: Plugin, instance: Any, inputs: Mapping[str, str] | None = None) -> ProbePlan:
    """Records a plug-in's revision and settings, and fingerprints the files that they name."""
    settings, files = {}, dict(inputs or {})
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if isinstance(value, Path):
            if value.is_file():
                files.setdefault(field.name, hashlib.sha256(value.read_bytes()).hexdigest()[:32])
            value = printable(value)
        settings[field.name] = list(value) if isinstance(value, tuple) else value
    return ProbePlan(revision=plugin.revision, settings=settings, files=files)


def flattened(table: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens nested tables into dotted names."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = flattened(value) if isinstance(value, Mapping) else {"": value}
        flat |= {f"{key}.{name}" if name else key: item for name, item in inner.items()}
    return flat
