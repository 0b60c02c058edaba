"""Whatever lies near the edge of an image: tags, rulers, frames, collimation and scenery."""

from cuecheck.cues.border.view import BorderView
from cuecheck.cues.cue import Cue

CUE = Cue("border", BorderView(), (f"{__name__}.probe",))
