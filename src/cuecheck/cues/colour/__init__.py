"""A colour cast, or a hue, that goes with a class."""

from cuecheck.cues.colour.view import ColourView
from cuecheck.plugins import Cue, register_cue
from cuecheck.results.views import ScanView

register_cue(
    Cue(
        __name__,
        views={"colour": ColourView()},
        scan_views={"colour-statistics": ScanView("overall colour")},
        probes=["probe"],
        scans=["scan"],
        remedies=["remedies"],
        repairs=["remedies:ColourRepair"],
    )
)
