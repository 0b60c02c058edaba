"""Traces of the camera, scanner or export setting that one class came from."""

from cuecheck.cues.capture.view import CaptureView
from cuecheck.cues.cue import Cue

CUE = Cue("capture", CaptureView(), (f"{__name__}.probe",))
