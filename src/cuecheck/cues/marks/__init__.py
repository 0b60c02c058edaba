"""Small marks: those found in the images, the user's own stamp, and backdoor triggers."""

from cuecheck.cues.marks.view import ArtefactsView, BackdoorView, OverlayView
from cuecheck.plugins import Cue, register_cue

register_cue(
    Cue(
        __name__,
        views={"artefacts": ArtefactsView(), "overlay": OverlayView(), "backdoor": BackdoorView()},
        probes=["artefacts", "overlay", "backdoor"],
        remedies=["remedies"],
        repairs=["remedies:ArtefactsRepair", "remedies:OverlayRepair"],
    )
)
