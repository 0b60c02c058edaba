"""Parts of a class on which a model fails: named by attributes, or found as slices."""

from cuecheck.cues.groups.view import GroupsView, SlicesView
from cuecheck.plugins import Cue, register_cue
from cuecheck.results.views import ScanView

register_cue(
    Cue(
        __name__,
        views={"groups": GroupsView(), "slices": SlicesView()},
        scan_views={"attributes": ScanView("the manifest's attributes", "Attribute")},
        probes=["probe", "slices"],
        scans=["scan"],
        repairs=["repair:GroupsRepair"],
    )
)
