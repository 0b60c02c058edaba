"""One folder for each family of shortcuts, with its edits, probe, words and template.

No family imports another, and importing this package imports no torch.
"""

from cuecheck.cues import border, capture
from cuecheck.report.views import VIEWS

CUES = (border.CUE, capture.CUE)

VIEWS.update({cue.name: cue.view for cue in CUES})
