"""Translucent text across the image, as in ImageNet-W (Li et al., 2023)."""

from cuecheck.cues.watermark.view import WatermarkView
from cuecheck.plugins import Cue, register_cue

register_cue(
    Cue(
        __name__,
        views={"watermark": WatermarkView()},
        probes=["probe"],
        remedies=["remedies"],
        repairs=["remedies:WatermarkRepair"],
        watched_outputs={"carton": "probe:carton_output"},
    )
)
