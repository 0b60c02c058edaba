"""What `auto` does about a flagged attribute: it balances the groups, if no edit cures it."""

from collections.abc import Collection

from cuecheck.core.errors import InputError
from cuecheck.cues.groups.view import GroupsView
from cuecheck.data.groups import attributes_of
from cuecheck.results.record import AuditRecord
from cuecheck.training.context import Context
from cuecheck.training.repair import Repair


class GroupsRepair(Repair):
    """Has no edit of its own. An attribute named like a cue or a region gets that one's edit."""

    probe = "groups"

    def targets(self, context: Context) -> list[str]:
        return []

    def is_audited(self, probes: Collection[str], given: Collection[str], labels: bool) -> bool:
        return labels

    def faults(self, audit: AuditRecord) -> list[str]:
        result = audit.results[self.probe]
        return result.over_tolerance() if result.verdict == "relies" else []

    def accuracies(self, audit: AuditRecord) -> list[float]:
        return []  # candidates are ranked without group labels

    def attributes(self, audit: AuditRecord, context: Context) -> tuple[list[str], list[str]]:
        read = GroupsView().read(audit.results[self.probe]).attributes
        try:
            known = attributes_of(context.train)
        except InputError:
            known = ()
        return read, [name for name in self.faults(audit) if name in known]
