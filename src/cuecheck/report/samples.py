"""The sample on which a probe measured the edits that no verdict rests on."""

import numpy as np

from cuecheck.results.record import AuditRecord, ProbeResult


def sample_size(audit: AuditRecord, result: ProbeResult) -> int | None:
    """None if it took every image."""
    table = audit.arrays.get(result.table or "", {})
    if "described" in table:
        return len(np.unique(table["id"][table["described"].astype(bool)]))
    if result.cue == "texture" and 0 < (rows := len(table.get("id", ()))) < audit.images.used:
        return rows
    return None
