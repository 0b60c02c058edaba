"""What reports know of a cue. A view works from saved files, and needs no torch."""

from typing import Any, Protocol

from cuecheck.results.record import AuditRecord, ProbeResult


class CueView(Protocol):
    """Its package holds the template `section.html`."""

    @property
    def package(self) -> str: ...

    def headline(self, audit: AuditRecord, result: ProbeResult) -> tuple[str, str]:
        """The finding in one sentence, and its evidence in a few."""

    def section(self, audit: AuditRecord, result: ProbeResult, pictured: bool) -> dict[str, Any]:
        """What the template gets as `view`, beside the probe's `examples`."""


VIEWS: dict[str, CueView] = {}  # by probe; `cuecheck.cues` fills it
