"""What a family of shortcuts registers."""

from dataclasses import dataclass

from cuecheck.report.views import CueView


@dataclass(frozen=True)
class Cue:
    """The parts that need torch are named, so that a saved report can be drawn without them."""

    name: str
    view: CueView
    modules: tuple[str, ...]  # importing them registers its probes and remedies
