"""Simplicity bias (Shah et al., 2020): a model uses the simplest feature, and no other."""

from cuecheck.cues.simplicity.view import RandomiseView, ReplicationView
from cuecheck.plugins import Cue, register_cue

register_cue(
    Cue(
        __name__,
        views={"randomise": RandomiseView(), "replication": ReplicationView()},
        probes=["randomise", "replication"],
    )
)
