"""What a search of the training and validation images found in one model."""

from collections.abc import Sequence
from dataclasses import dataclass

from cuecheck.probing.probe import Found
from cuecheck.results.record import AuditRecord


@dataclass(frozen=True)
class Lead:
    """A cue that the images offer, or that the model was flagged for."""

    probe: str
    target: str  # its name among the things to train against
    audit: AuditRecord
    found: Found | None  # None if the probe flags the model and names no cause in the data
    probable: bool  # the model was shown to use it, or the cue moves its scores a long way


@dataclass(frozen=True)
class Findings:
    audits: Sequence[AuditRecord]  # that of the validation images first, if there is one
    leads: Sequence[Lead]
    images: int  # that were searched

    @property
    def suspected(self) -> list[str]:
        """The targets that the model probably uses."""
        return list(dict.fromkeys(lead.target for lead in self.leads if lead.probable))

    @property
    def used(self) -> list[Found]:
        """The causes that the model probably uses, each as it was first found."""
        found = [lead.found for lead in self.leads if lead.found and lead.probable]
        return [one for n, one in enumerate(found) if one.key not in {f.key for f in found[:n]}]
