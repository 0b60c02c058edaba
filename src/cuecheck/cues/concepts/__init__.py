"""Things that go with a class without being it: a place, or an object beside the subject."""

from cuecheck.cues.concepts.view import ConceptsView
from cuecheck.plugins import Cue, register_cue

register_cue(
    Cue(
        __name__,
        views={"concepts": ConceptsView()},
        probes=["probe"],
        remedies=["remedies"],
        teacher="teacher:second_opinion",
        repairs=["repair:ConceptsRepair"],
    )
)
