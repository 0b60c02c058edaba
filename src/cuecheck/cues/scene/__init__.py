"""The background, and named regions such as a co-occurring object. Both need masks."""

from cuecheck.cues.scene.view import BackgroundView, RegionView
from cuecheck.plugins import Cue, register_cue

register_cue(
    Cue(
        __name__,
        views={"background": BackgroundView(), "region": RegionView()},
        probes=["probes"],
        remedies=["remedies"],
        repairs=["remedies:BackgroundRepair", "remedies:RegionRepair"],
    )
)
