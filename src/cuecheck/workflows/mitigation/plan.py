"""Which remedies to train, how to audit them, and where to put the results."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cuecheck.core.errors import InputError, choices
from cuecheck.core.files import read_text, write_text
from cuecheck.engine.processes import ProcessGroup
from cuecheck.plugins import Plugin, plugins, spelled
from cuecheck.probing.probe import Probe
from cuecheck.training.context import Remedy
from cuecheck.training.repair import repairs
from cuecheck.training.schedule import TRAIN, TrainSettings
from cuecheck.workflows import saved
from cuecheck.workflows.mitigation import folder
from cuecheck.workflows.mitigation.folder import PROBES, differences
from cuecheck.workflows.mitigation.search import DOMAINS, DomainSettings, Search, flattened
from cuecheck.workflows.request import ALL, Request
from cuecheck.workflows.saved import remove_pictures
from cuecheck.workflows.settings import build, group_settings, plan_of

CONTROL, DEFAULT_REMEDY = "erm", "auto"

_CLAIM = "mitigation.json"
_CLAIM_VERSION = 1


@dataclass
class Plan:
    """Making one checks all that needs no model."""

    remedies: Sequence[str] = ()
    probes: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    allow: Sequence[str] = ()
    out: Path | None = None
    overwrite: bool = False
    no_images: bool = False
    leave_one_domain_out: bool = False
    thorough: bool = False

    def __post_init__(self) -> None:
        known, probes = plugins("remedy"), plugins("probe")
        named = [spelled(name) for entry in self.remedies for name in entry.split(",")]
        for name in set(named) - {*known, ALL}:
            raise InputError(f"There is no remedy '{name}'. {choices(name, known)}")
        self.asked = set(named or [DEFAULT_REMEDY])  # with `all`, the others may be left out
        order = [
            CONTROL,
            *(n for name in named or [DEFAULT_REMEDY] for n in (known if name == ALL else [name])),
        ]
        self.plugins = {name: known[name] for name in order}
        owners = [*known, TRAIN.name, DOMAINS.name]
        grouped = group_settings(self.settings, "probe", owners)
        # So that settings are named once, for a remedy and for those that borrow its edit.
        borrowed, excused = set(), set()
        borrowing = "auto" in self.plugins or "shifts" in grouped.get("lle", ())
        for owner, settings in filter(None, (r.shares_settings for r in repairs() if borrowing)):
            shared = {field.name for field in dataclasses.fields(settings)}
            if (given := grouped.get(owner, {}).keys()) & shared:
                borrowed.add(owner)
                excused |= {owner} if given <= shared else set()
        for name in grouped.keys() & known.keys() - self.plugins.keys() - excused:
            raise InputError(
                f"There are settings for {name}, which is not run. Add --remedy {name}."
            )
        self.built: dict[str, Remedy] = {
            name: build(plugin, grouped.get(name, {})) for name, plugin in self.plugins.items()
        }
        self.train: TrainSettings = build(TRAIN, grouped.get("train", {}))
        self.domains = self._domain_settings(grouped.get(DOMAINS.name, {}))
        self.search = Search(self.domains.trials, self.domains.search, self.plugins, grouped)
        self.audited = bool(self.probes) or not self.leave_one_domain_out
        self.probe_settings = {name: grouped[name] for name in grouped if name in probes}
        self.every_probe = {n: build(p, grouped.get(n, {})) for n, p in probes.items()}
        self.borrowed = {name: build(known[name], grouped[name]) for name in borrowed}
        self._inherited: set[str] = set()
        self.request = self.request_for(self.probes, None)
        if self.out:
            saved.check_writable(self.out)

    def _domain_settings(self, given: Mapping[str, Any]) -> DomainSettings:
        if given and not self.leave_one_domain_out:
            raise InputError(f"domains.{next(iter(given))} needs --leave-one-domain-out. Add it.")
        flat, prefix = flattened(given), "search."
        ranges = {
            key.removeprefix(prefix): flat.pop(key) for key in [*flat] if key.startswith(prefix)
        }
        if "search" in flat:
            raise InputError(
                "domains.search names no setting. Write it as in "
                "domains.search.train.learning_rate=log:1e-4..1e-2."
            )
        settings: DomainSettings = build(DOMAINS, {**flat, "search": ranges})
        if settings.select == "oracle" and settings.trials == 1:
            raise InputError(
                "domains.select=oracle has no trials to choose among. Add --set domains.trials=20."
            )
        return settings

    def request_for(self, probes: Sequence[str], out: Path | None) -> Request:
        """A probe's settings may be meant for a remedy alone, so they need not switch it on."""
        named = {spelled(name) for name in probes}
        suite = not named or named & {"default", ALL}
        request = Request(
            probes=probes,
            settings={n: given for n, given in self.probe_settings.items() if suite or n in named},
            out=out,
            overwrite=True,  # the folder as a whole has been claimed
            allow=self.allow,
            no_images=self.no_images,
            brief=True,
            thorough=self.thorough,
        )
        request.be_thorough(self._inherited)
        return request

    def keep_effort(self, world: ProcessGroup) -> None:
        """Every audit is as thorough as the control's was, if this is a repeat."""
        held = self.out.glob(f"audits/{CONTROL}/**/audit.json") if self.out else ()
        first = None if self.overwrite else min((file.parent for file in held), default=None)
        self._inherited = world.lead("effort", lambda: saved.thorough_probes(first))

    def search_request(self, labels: bool) -> Request:
        """For a remedy's own audits: each probe whose cue it can treat, if the inputs allow it."""
        audited, given = self.request.plugins, self.probe_settings
        probes = [r.probe for r in repairs() if r.is_audited(audited, given, labels)]
        request = self.request_for(probes, None)
        request.asked, request.no_images = set(), False  # a mark is made of pixels; none is saved
        request.answered = False
        return request

    def _domain_claims(self) -> dict[str, object]:
        if not self.leave_one_domain_out:
            return {folder.DOMAINS: None}
        settings = self.domains
        return {
            folder.DOMAINS: [sorted({*settings.hold_out}), settings.trials, settings.select],
            **{f"{owner} ranges": ranges for owner, ranges in self.search.identities().items()},
        }

    def claim(
        self, inputs: Mapping[str, object], reads: Sequence[Path], sources: Sequence[str]
    ) -> None:
        """Only the same command may write into a folder again, though it may add remedies."""
        if self.out is None:
            return
        for file in reads:
            if file.is_relative_to((self.out / "models").resolve()):
                raise InputError(
                    f"{file} is an input, and results would go beside or over it. Choose another "
                    "--out."
                )
        remedies, probes = plugins("remedy"), plugins("probe")
        described = {
            **self._domain_claims(),
            folder.TRAIN: dataclasses.asdict(self.train),
            PROBES: {
                "allow": sorted(self.allow),
                "given": {
                    n: _claimed(probes[n], self.every_probe[n], given.get("thorough") is not None)
                    for n, given in self.probe_settings.items()
                },
                **{
                    n: _claimed(probes[n], p) for n, p in self.request.built.items() if self.audited
                },
            },
            "--thorough": self.thorough,
            **inputs,
            **{
                f"{n} settings": plan_of(remedies[n], r).model_dump()
                for n, r in {**self.built, **self.borrowed}.items()
            },
        }
        ours, path = json.loads(json.dumps(described)), self.out / _CLAIM
        earlier = {} if self.overwrite else self._check_repeated(self.out, ours)
        own = folder.own_files(self.out)
        doomed = own if self.overwrite else []
        named = (*reads, *sources, *flattened(self.settings).values())
        texts = (os.path.expanduser(one) for one in named if isinstance(one, str | Path))  # noqa: PTH111
        folder.check_spared(self.out, doomed, map(Path, filter(os.path.exists, texts)))
        # What an earlier run began, a kill may have left without a record.
        begun = _held(path) or {}
        fresh = [name for name in self.plugins if f"{name} settings" not in begun]
        folder.check_clear(self.out, fresh, own)
        content = {"schema_version": _CLAIM_VERSION, "inputs": {**earlier, **ours}}
        try:
            saved.remove(self.out, doomed)
            write_text(path, json.dumps(content, indent=1) + "\n")
        except OSError as error:
            raise saved.unwritable(self.out, error) from error
        if self.no_images:  # also from the remedies that this run leaves as they are
            for home, _ in folder.own_audits(self.out):
                remove_pictures(home)

    def _check_repeated(self, out: Path, ours: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the earlier claim, if there is one."""
        mend = "Choose another --out, or add --overwrite to replace it."
        if not (path := out / _CLAIM).exists():
            records = "comparison.json", "domains.json", "audit.json", saved.REPORT_FILE
            for name in ("models", "audits", *records):
                if (out / name).exists():
                    raise InputError(f"{out} already holds {name}. {mend}")
            return {}
        unreadable = InputError(f"{path} cannot be read. {mend}")
        if (earlier := _held(path)) is None:
            raise unreadable
        built = {f"{name} settings": one for name, one in {**self.built, **self.borrowed}.items()}
        owners = {**self.every_probe, **built, folder.TRAIN: self.train}
        audits = (
            a for home, a in folder.own_audits(out) if home.is_relative_to(out / "audits" / CONTROL)
        )
        control = next((audit.environment for audit in audits), None)
        try:
            other = next(differences(earlier, ours, owners, self.request, control), None)
        except (KeyError, TypeError, AttributeError) as error:
            raise unreadable from error
        if other:
            raise InputError(f"{out} already holds results with other {other}. {mend}")
        return earlier


def _held(path: Path) -> dict[str, Any] | None:
    try:
        return dict(json.loads(read_text(path))["inputs"])
    except (ValueError, KeyError, TypeError):
        return None


def _claimed(plugin: Plugin, probe: Probe, effort_given: bool = False) -> dict[str, Any]:
    """Without `thorough` unless it was set, since the first releases had no such setting."""
    plan = plan_of(plugin, probe)
    return plan.model_dump(exclude=None if effort_given else {"settings": {"thorough"}})
