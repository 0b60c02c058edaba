"""Traces of the camera, scanner or export setting that one class came from."""

from cuecheck.cues.capture.view import CaptureView
from cuecheck.plugins import Cue, register_cue
from cuecheck.results.views import ScanView

register_cue(
    Cue(
        __name__,
        views={"capture": CaptureView()},
        scan_views={
            "noise": ScanView("grain and sharpness"),
            "file-properties": ScanView("file properties"),
        },
        probes=["probe"],
        repairs=["repair:CaptureRepair"],
        scans=["scans"],
    )
)
