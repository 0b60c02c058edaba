"""Whether a `mitigate` command is the one that a folder's `mitigation.json` describes.

The rule is that of audits. What the user chose must agree, and what a release chose need not:
it may since have revised a plug-in, given it a new setting, or changed a suite of probes.
"""

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from cuecheck.results.record import Environment
from cuecheck.workflows import discovery
from cuecheck.workflows.request import ALL, DEFAULT, Request

TRAIN, PROBES, DOMAINS = "train settings", "probes or their settings", "domain settings"

Claim = Mapping[str, Any]


def differences(
    earlier: Claim, ours: Claim, built: Claim, request: Request, control: Environment | None
) -> Iterator[str]:
    """`built` has the object behind each entry of settings, and behind each probe.

    `control` is from the control's audit, if that was reached.
    """
    for what, new in ours.items():
        old = earlier.get(what, None if what == DOMAINS else new)
        if what == PROBES:
            same = _same_probes(old, new, built, request, control)
        elif what == TRAIN:
            same = _same_settings(old, new, built[what])
        else:
            same = _same_plugin(old, new, built[what]) if what in built else old == new
        if not same:
            yield what


def _same_probes(
    old: Claim, new: Claim, built: Claim, request: Request, control: Environment | None
) -> bool:
    if old["allow"] != new["allow"] or old["given"].keys() != new["given"].keys():
        return False
    before, now = ({**one, **one["given"]} for one in (old, new))
    if old.keys() != new.keys():
        named = _named(request.probes)
        # Without an audit, it shows only that probes were run, and that no new one is asked for.
        alike = len(old) > 2 and not request.asked & (new.keys() - old.keys())
        if control:
            alike = named == _named(control.given_probes)
        if not (alike and named & {DEFAULT, ALL}):
            return False
    given = {f"{probe}.{name}" for probe, name in request.given}
    given.update(control.given_settings if control else ())
    for probe in before.keys() & now.keys() - {"allow", "given"}:
        one, other = before[probe], now[probe]
        revised = other["settings"] if one["revision"] != other["revision"] else ()
        free = [name for name in revised if f"{probe}.{name}" not in given]
        if not _same_plugin(one, other, built[probe], free):
            return False
    return True


def _named(probes: Collection[str]) -> set[str]:
    return {discovery.spelled(name) for name in probes} or {DEFAULT}


def _same_plugin(old: Claim, new: Claim, plugin: Any, free: Collection[str] = ()) -> bool:
    """`free` are the settings whose defaults may have changed."""
    settings = old["settings"]
    if old["revision"] != new["revision"]:  # which may have dropped some
        settings = {n: v for n, v in settings.items() if n in new["settings"]}
    settings = {**settings, **{name: new["settings"][name] for name in free}}
    return old["files"] == new["files"] and _same_settings(settings, new["settings"], plugin)


def _same_settings(old: Claim, new: Claim, owner: Any) -> bool:
    """A setting that did not exist was at its default."""
    fields = [f for f in dataclasses.fields(owner) if f.default is not dataclasses.MISSING]
    defaults = json.loads(json.dumps({f.name: f.default for f in fields}, default=str))
    return bool({**defaults, **old} == {**defaults, **new})
