"""Texture in place of shape (Geirhos et al., 2019)."""

from cuecheck.cues.texture.view import (
    CueConflictView,
    PatchesView,
    ShapeDimensionsView,
    TextureView,
)
from cuecheck.plugins import Cue, register_cue

register_cue(
    Cue(
        __name__,
        views={
            "texture": TextureView(),
            "cue-conflict": CueConflictView(),
            "patches": PatchesView(),
            "shape-dimensions": ShapeDimensionsView(),
        },
        probes=["probes"],
        remedies=["remedies"],
        repairs=["remedies:TextureRepair"],
    )
)
