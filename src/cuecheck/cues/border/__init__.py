"""Whatever lies near the edge of an image: tags, rulers, frames, collimation and scenery."""

from cuecheck.cues.border.view import BorderView
from cuecheck.plugins import Cue, register_cue
from cuecheck.results.views import ScanView

register_cue(
    Cue(
        __name__,
        views={"border": BorderView()},
        scan_views={"borders": ScanView("the borders of the images")},
        probes=["probe"],
        repairs=["repair:BorderRepair"],
        scans=["scan"],
    )
)
