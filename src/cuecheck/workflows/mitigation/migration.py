"""Reading a `mitigation.json` that an earlier release wrote."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

from cuecheck.plugins import Remedy
from cuecheck.training.schedule import TrainSettings

TRAIN, PROBES, DOMAINS = "train settings", "probes or their settings", "domain settings"

# In suites since the first release.
_LATER_PROBES = {
    "artefacts",
    "backdoor",
    "patches",
    "randomise",
    "replication",
    "shape-dimensions",
    "slices",
}


def migrated(
    earlier: Mapping[str, Any],
    ours: Mapping[str, Any],
    asked: Collection[str],
    remedies: Mapping[str, Remedy],
) -> dict[str, Any]:
    """What the command behind `earlier` would claim today.

    A setting that it lacked was at its default. A probe that it lacked joins its suite, unless
    that probe is now `asked` for by name.
    """
    claim = {DOMAINS: None, **earlier}
    claim[TRAIN] = {**dataclasses.asdict(TrainSettings()), **earlier[TRAIN]}
    joined = _LATER_PROBES & ours[PROBES].keys() - set(asked)
    claim[PROBES] = {**{name: ours[PROBES][name] for name in joined}, **earlier[PROBES]}
    for name, remedy in remedies.items():
        if held := earlier.get(key := f"{name} settings"):
            claim[key] = {**held, "settings": {**_defaults(remedy), **held["settings"]}}
    return claim


def _defaults(plugin: Any) -> dict[str, Any]:
    fields = [f for f in dataclasses.fields(plugin) if f.default is not dataclasses.MISSING]
    return dict(json.loads(json.dumps({f.name: f.default for f in fields}, default=str)))
