"""A few spatial frequencies that give a class away (Wang et al., 2023 and 2025)."""

from cuecheck.cues.frequency.view import FrequencyView, SpectrumView
from cuecheck.plugins import Cue, register_cue

register_cue(
    Cue(
        __name__,
        views={"frequency": FrequencyView()},
        scan_views={"spectrum": SpectrumView("patterns of stripes and texture")},
        probes=["probe"],
        scans=["scan"],
        remedies=["remedies"],
        repairs=["remedies:FrequencyRepair"],
    )
)
