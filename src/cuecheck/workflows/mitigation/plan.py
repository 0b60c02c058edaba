"""Which remedies to train, how to audit them, and where to put the results."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cuecheck.core.errors import InputError, choices
from cuecheck.plugins import plugins, spelled
from cuecheck.training.context import Remedy
from cuecheck.training.repair import repairs
from cuecheck.training.schedule import TRAIN, TrainSettings
from cuecheck.workflows.mitigation.search import DOMAINS, DomainSettings, Search
from cuecheck.workflows.request import ALL, Request
from cuecheck.workflows.settings import build, flattened, group_settings, plan_of

CONTROL, DEFAULT_REMEDY = "erm", "auto"


@dataclass
class MitigationPlan:
    """The options of one `mitigate`. Making one builds the remedies and checks all settings."""

    remedies: Sequence[str] = ()
    probes: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    allow: Sequence[str] = ()
    out: Path | None = None
    overwrite: bool = False
    no_images: bool = False
    leave_one_domain_out: bool = False
    thorough: bool = False
    command: Sequence[str] | None = None  # without --out, for the advice to build on
    model_words: Sequence[str] = ()  # those of them that name the model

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
        self.request = self.request_for(self.probes, None)

    def add(self, name: str) -> None:
        """Adds a remedy that another has suggested, with its default settings."""
        self.plugins[name] = plugins("remedy")[name]
        self.built[name] = build(self.plugins[name], {})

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

    def request_for(
        self, probes: Sequence[str], out: Path | None, sparing: bool = False
    ) -> Request:
        """Returns the request for one audit of a trained model.

        A probe's settings may be meant for a remedy alone, so they need not switch the probe on.
        """
        named = {spelled(name) for name in probes}
        suite = not named or named & {"default", ALL}
        return Request(
            probes=probes,
            settings={n: given for n, given in self.probe_settings.items() if suite or n in named},
            out=out,
            overwrite=True,  # the folder as a whole has been claimed
            allow=self.allow,
            no_images=self.no_images,
            brief=True,
            thorough=self.thorough,
            sparing=sparing,
        )

    def search_request(self, labels: bool, lenient: bool) -> Request:
        """Returns the request for a remedy's own audits, with the probes of cues it can treat."""
        audited, given = self.request.plugins, self.probe_settings
        kept = {spelled(cue) for entry in self.allow for cue in entry.split(",")}
        probes = [r.probe for r in repairs() if r.is_audited(audited, given, labels)]
        probes = [probe for probe in probes if probe not in kept] or probes
        request = self.request_for(probes, None, sparing=not self.probes)
        request.probes, request.asked, request.no_images = self.probes, set(), True
        for name, probe in request.built.items():
            if lenient and hasattr(probe, "lenient"):
                request.built[name] = dataclasses.replace(probe, lenient=True)  # type: ignore[type-var]
        return request

    def identity(self) -> dict[str, object]:
        """Returns the settings that a repeat of the command must share, by their names in words."""
        probes, remedies, domains = plugins("probe"), plugins("remedy"), self.domains
        given = {name: self.every_probe[name] for name in self.probe_settings}
        audited = self.request.built if self.audited else {}
        found: dict[str, object] = {"domain settings": None}
        if self.leave_one_domain_out:
            found["domain settings"] = [sorted({*domains.hold_out}), domains.trials, domains.select]
            found |= {f"{owner} ranges": one for owner, one in self.search.identities().items()}
        return found | {
            "train settings": dataclasses.asdict(self.train),
            "probes or their settings": {
                "allow": sorted(self.allow),
                "given": {n: plan_of(probes[n], probe).model_dump() for n, probe in given.items()},
                **{n: plan_of(probes[n], probe).model_dump() for n, probe in audited.items()},
            },
            "--thorough": self.thorough,
            **{
                f"{name} settings": plan_of(remedies[name], remedy).model_dump()
                for name, remedy in {**self.built, **self.borrowed}.items()
            },
        }
