"""Whether the classes come from different sources, which no remedy can mend."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol, runtime_checkable

from cuecheck.data.imageset import ImageSet
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import view_of
from cuecheck.probing.probe import Found
from cuecheck.results.views import Sentences
from cuecheck.workflows.audit import Examination
from cuecheck.workflows.request import Request

_MOST_TRIED = 4  # each costs passes over a sample of the images


@runtime_checkable
class SeesSources(Protocol):
    """A probe whose view may call for other images, and that can tell if an edit ends the need."""

    def sees_sources(self, model: Classifier, data: ImageSet, run: Run) -> bool:
        """Whether these very images still give their classes away by anything but the subject."""


def to_collect(
    examined: Examination, searched: Sequence[Found], request: Request, run: Run
) -> Sentences | None:
    """Says which images to collect, if a probe calls for that and no single cue explains it.

    `searched` are further cues that might explain it, from the training images.
    """
    audit = examined.record
    for name, result in audit.results.items():
        if result.status != "ok" or result.allowed:
            continue
        if not (words := view_of(name).to_collect(audit, result)):
            continue
        # To swap a place shows only where the sources differ, and not by what.
        cues = [
            one
            for one in (*searched, *examined.causes)
            if one.probe != name and one.cause.equaliser
            if not (one.cause.vague or one.cause.specific)
        ]
        cues.sort(key=lambda one: (one.cause.faint, one.cause.verdict != "relies"))
        probe, model = request.built[name], examined.bound.model
        with run.progress.within("Telling sources from single cues"):
            if not isinstance(probe, SeesSources) or not any(
                _explains(one, probe, model, run) for one in cues[:_MOST_TRIED]
            ):
                return words
    return None


def _explains(found: Found, probe: SeesSources, model: Classifier, run: Run) -> bool:
    """Whether the images show their source until the cue is equalised, and then no longer."""
    assert found.cause.equaliser is not None
    with suppress(Exception), run.world.agreeing():  # unexplained, the finding stands
        equalised = found.cause.equaliser.applied_to(found.data, model.spec, run)
        # The probe may have judged the training images, and those of this cue may show nothing.
        return not probe.sees_sources(model, equalised, run) and probe.sees_sources(
            model, found.data, run
        )
    return False
