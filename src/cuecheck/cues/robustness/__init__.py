"""What a shortcut costs elsewhere: on other test sets, under corruptions and under attack."""

from cuecheck.cues.robustness.view import AttacksView, CorruptionsView, ShiftView
from cuecheck.plugins import Cue, register_cue

register_cue(
    Cue(
        __name__,
        views={"shift": ShiftView(), "corruptions": CorruptionsView(), "attacks": AttacksView()},
        probes=["shift", "corruptions", "attacks"],
        remedies=["remedies"],
    )
)
