"""Copies of an image, and subjects, that are shared between splits or labels."""

from cuecheck.cues.duplicates.view import DuplicatesView
from cuecheck.plugins import Cue, register_cue

register_cue(Cue(__name__, scan_views={"duplicates": DuplicatesView("copies")}, scans=["scan"]))
