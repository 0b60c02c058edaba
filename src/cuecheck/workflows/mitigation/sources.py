"""Whether the classes come from different sources, which no remedy can mend."""

from collections.abc import Sequence
from contextlib import suppress

from cuecheck.data.imageset import ImageSet
from cuecheck.engine.run import Run
from cuecheck.plugins import view_of
from cuecheck.probing.probe import Found, Probe
from cuecheck.results.finding import judge
from cuecheck.results.views import Sentences
from cuecheck.workflows.audit import Examination
from cuecheck.workflows.request import Request

_MOST_TRIED = 4  # each costs a run of the probe


def to_collect(
    examined: Examination, searched: Sequence[Found], request: Request, run: Run
) -> Sentences | None:
    """Says which images to collect, if a probe calls for that and no single edit silences it.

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
        probe = request.built[name]
        with run.progress.within("Telling sources from single cues"):
            if not any(_explains(one, name, probe, examined, run) for one in cues[:_MOST_TRIED]):
                return words
    return None


def _explains(found: Found, name: str, probe: Probe, examined: Examination, run: Run) -> bool:
    """Whether the probe calls for other images until the cue is equalised, and then no longer."""
    model, equaliser = examined.bound.model, found.cause.equaliser
    assert equaliser is not None

    def calls(data: ImageSet) -> bool:
        result = judge(probe.measure(model, data, run), data.class_names, [])
        return view_of(name).to_collect(examined.record, result) is not None

    with suppress(Exception), run.world.agreeing():  # unexplained, the finding stands
        equalised = equaliser.applied_to(found.data, model.spec, run)
        # A probe reads edited images alone, and not the training images that lie beside them.
        return not calls(equalised) and calls(found.data.edited(lambda batch: batch, "as it is"))
    return False
