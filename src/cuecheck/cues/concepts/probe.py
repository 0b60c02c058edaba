"""The `concepts` probe."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field

from cuecheck.core.errors import InputError, UnmetNeedError
from cuecheck.core.files import Arrays
from cuecheck.core.table import Table, joined
from cuecheck.cues.concepts import naming
from cuecheck.cues.concepts.discovery import ID_FORM, Concept, Search
from cuecheck.cues.concepts.export import exported
from cuecheck.cues.concepts.trial import MEASURES, Trial
from cuecheck.cues.concepts.view import PICTURED, ConceptsDetails, TestedConcept
from cuecheck.data.imageset import ImageSet
from cuecheck.engine.run import Run
from cuecheck.models.classifier import Classifier
from cuecheck.plugins import register
from cuecheck.probing import offers, paired
from cuecheck.probing.backbone import DEFAULT_MODEL, load_backbone, seconds_an_image
from cuecheck.probing.manifests import Export, exports_of
from cuecheck.probing.probe import CLASSES, CausalFinding, Cause, Equaliser, FollowUp, Job, Labels
from cuecheck.results.finding import EXAMPLES, Finding, Ruling
from cuecheck.results.record import Cost
from cuecheck.stats.intervals import Estimate
from cuecheck.stats.rules import GRAVEST_FIRST, Rule, Verdict

_SMALLEST_SIDE = 64  # up to which patches show too little for the default audit
_PASSES, _FEWEST_EDITED, _MOST_EDITED = 3, 96, 600  # in all; and images for one concept
_OFFERED = 0.6  # the held-out AUROC that earns a concept its test
_MOST_EXPORTED = 8
_NAMED_FROM = 3  # images, each of which gives up to two pictures
_SIGLIP_COST = 8  # of two pictures, in images through the backbone
_AT_THE_EDGE = 0.05  # a concept with that share of its patches there may be what a border shows
_PLAIN = 0.85  # the AUROC above which an unused concept is worth a word
_GET_NAMES = "Run: pip install 'cuecheck[names]'"
_COLUMNS = ("id", "label", "unit", "clean", "edited", "control", "target", "own")


@dataclass(frozen=True)
class _Tested:
    trial: Trial
    table: Table
    details: TestedConcept
    used: bool  # whether the model relies on it, allowed or not

    @property
    def rank(self) -> tuple[int, float]:
        """Gravest first: by its pull, and by how plainly it gives the class away."""
        pull, auroc = (one.value or 0 for one in (self.details.judged, self.details.offer))
        return GRAVEST_FIRST.index(self.details.verdict), -pull * (2 * auroc - 1)


@register("concepts", revision=1)
@dataclass(frozen=True)
class ConceptsProbe(FollowUp):
    """Finds the places and the nearby objects that go with each class, and tests the model on them.

    A helper model groups the patches of some of a class's images into concepts, and tells them from
    the class's own object. Each is then tested on other images: it is inserted into those of other
    classes, against a background from their own class, and it is removed from its own.
    """

    follows: ClassVar[tuple[str, ...]] = ("border", "background")

    tolerance: Annotated[
        float, Field(ge=0, lt=1, description="The excess pull above which a model relies.")
    ] = 0.1
    images: Annotated[int, Field(ge=200, description="The most images to look at.")] = 2000
    model: Annotated[str, Field(description="A DINOv2 model's name or folder.")] = DEFAULT_MODEL
    names: Annotated[
        bool | None,
        Field(description="Name the concepts. Default: if cuecheck[names] is installed."),
    ] = None
    name_model: Annotated[str, Field(description="A SigLIP model's name or folder.")] = (
        naming.DEFAULT_MODEL
    )
    vocabulary: Annotated[
        Path | None, Field(description="The names to choose from, one a line. Default: built in.")
    ] = None
    train: Annotated[
        Path | None,
        Field(description="Training images to export flagged concepts for. Default: if known."),
    ] = None
    allowed: Annotated[tuple[str, ...], Field(description="The ids given to --allow.")] = ()

    def allowing(self, cues: Collection[str]) -> Self:
        ids = {cue.removeprefix("concepts:") for cue in cues if cue.startswith("concepts:")}
        for given in sorted(one for one in ids if not ID_FORM.fullmatch(one)):
            raise InputError(
                f"--allow concepts:{given} is not a concept's id. Copy the option from beside the "
                "concept's gallery in the report."
            )
        return replace(self, allowed=tuple(sorted({*self.allowed, *ids})))

    def not_by_default(self, data: ImageSet) -> str | None:
        sides = np.minimum(data.table["height"], data.table["width"])
        if np.median(sides) > _SMALLEST_SIDE:
            return None
        return "The images are too small to show concepts. Add --probe default --probe concepts."

    def plan(self, model: Classifier, data: ImageSet, run: Run) -> Job:
        job = self._job(model, data, run, lambda: paired.present(data.table), self.images)
        load_backbone(self.model, "--set concepts.model", run)
        return job

    def plan_follow_up(self, model: Classifier, data: ImageSet, run: Run, labels: Labels) -> Job:
        return replace(self._job(model, data, run, labels, most_exported=0), conditional=True)

    def _job(
        self, model: Classifier, data: ImageSet, run: Run, labels: Labels, most_exported: int
    ) -> Job:
        """Training images are exported unasked if there are at most `most_exported`."""
        if (classes := len(paired.present(data.table))) < 2:
            raise UnmetNeedError(
                f"{data.source} has one class, and a concept is tested on others. Add a class."
            )
        words = self._words()
        read = min(len(data), self.images)
        exports: dict[str, Export] = {}
        notes = [f"It looked at {read:,} of the images. For a manifest, raise concepts.images."]
        if not data.is_edited and (read == len(data) or self.train):
            exports, notes = exports_of("concepts", self.train, data, run, most_exported)
        described = max(read, sum(len(images) for images, _ in exports.values()))
        described += _SIGLIP_COST * _NAMED_FROM * min(classes, PICTURED) * bool(words)
        cost = Cost(forward_images=_PASSES * read, seconds=described * seconds_an_image(run))
        inputs = {"train": exports["train"][0].fingerprint()} if "train" in exports else {}

        def find() -> Finding:
            wanted, backbone = labels(), load_backbone(self.model, "--set concepts.model", run)
            small = offers.small_classes(data.table)
            search, searched = Search.of(
                backbone, data, read, [c for c in wanted if c not in small]
            )
            short = {label: small.get(label) for label in wanted if label not in searched}
            tested = self._tested(model, data, run, search, searched)
            # On edited images, only the verdicts are wanted.
            shown = [] if data.is_edited else tested[:PICTURED]
            remarks = self._name(shown, words, run) + self._unmatched(tested)
            if short.keys() - small.keys():
                remarks.append(
                    f"It searched {len(searched)} classes. For all, raise concepts.images."
                )
            files = _manifests(search, exports, tested)
            finding = self._finding(data, tested, searched, short)
            return replace(
                finding,
                exhibits={EXAMPLES: _pictures(shown) | files} if shown else {},
                notes=[*remarks, *(notes if _flagged(tested) else ())],
            )

        return Job(self, cost, find, inputs)

    def _words(self) -> naming.Vocabulary | None:
        """The names to choose from, or none if the concepts are to have no names."""
        if (self.names or self.vocabulary) and not naming.is_installed():
            raise InputError(f"Names for concepts need an extra. {_GET_NAMES}")
        named = naming.is_installed() if self.names is None else self.names
        return naming.Vocabulary.read(self.vocabulary) if named else None

    @property
    def _rule(self) -> Rule:
        return Rule(above={"excess": self.tolerance}, clear_below=2.5 * self.tolerance)

    def _verdict(self, trial: Trial, excess: Estimate, loss: Estimate) -> Verdict:
        """Removal brings in another class's own cues, so it can only keep a verdict open."""
        verdict = self._rule.verdict({"excess": excess})
        if verdict == "clear":
            return "inconclusive" if (loss.low or 0) > self.tolerance else verdict
        return verdict if offers.surely_above(trial.offer, 0.5) else "inconclusive"

    def _tested(
        self, model: Classifier, data: ImageSet, run: Run, search: Search, labels: Sequence[int]
    ) -> list[_Tested]:
        """Each concept that gives its class away on the held-out images too, gravest first."""
        clean = paired.clean_table(model, data, run, search.data)
        trials = [
            Trial(model, run, concept, images, scores, ~search.searched, clean)
            for concept, images, scores in search.telling(labels)
        ]
        if not (trials := [t for t in trials if (t.offer.value or 0) >= _OFFERED]):
            return []
        each = min(max(_PASSES * len(search.data) // len(trials), _FEWEST_EDITED), _MOST_EDITED)
        level, tested = self._rule.level(len(trials)), []
        for trial in trials:
            concept, table = trial.concept, trial.outcomes(each, self._rule, level)
            estimates = {name: measure.estimate(table) for name, measure in MEASURES.items()}
            judged = MEASURES["excess"].estimate(table, level)
            verdict = self._verdict(trial, judged, estimates["loss"])
            allowed = any(map(concept.is_named_by, self.allowed))
            details = TestedConcept(
                id=concept.id,
                name=None,
                class_name=concept.class_name,
                role=concept.role,
                verdict="measured" if allowed else verdict,
                frequency=trial.frequency,
                offer=trial.offer,
                estimates=estimates,
                judged=judged,
            )
            tested.append(_Tested(trial, table, details, verdict == "relies"))
        return sorted(tested, key=lambda one: one.rank)

    def _name(
        self, tested: Sequence[_Tested], words: naming.Vocabulary | None, run: Run
    ) -> list[str]:
        """Gives each concept its name, or returns a note on why it has none."""
        if not (tested and words):
            return [f"The concepts can have names. {_GET_NAMES}"] * (
                self.names is None and bool(tested)
            )
        views = [(one.details.role, one.trial.alone(_NAMED_FROM, naming.SIDE)) for one in tested]
        work = partial(naming.names_for, views, words, self.name_model, run)
        try:
            names = run.world.lead("concept names", work)
        except InputError as error:
            return [str(error)]
        for one, name in zip(tested, names, strict=True):
            one.details.name = name
        return []

    def _unmatched(self, tested: Sequence[_Tested]) -> list[str]:
        return [
            f"--allow concepts:{given} names no concept that was found here."
            for given in self.allowed
            if not any(one.trial.concept.is_named_by(given) for one in tested)
        ]

    def _finding(
        self,
        data: ImageSet,
        tested: Sequence[_Tested],
        searched: Sequence[int],
        short: Mapping[int, int | None],
    ) -> Finding:
        """A class has the rows and the verdict of its gravest concept that is not allowed."""
        judged = [one for one in tested if one.details.verdict != "measured"]
        gravest = {one.trial.concept.label: one for one in reversed(judged)}
        sizes = np.bincount(data.table["label"]).tolist()
        rulings = {label: Ruling("clear", sizes[label]) for label in searched}
        rulings |= {label: Ruling("inconclusive", sizes[label], n) for label, n in short.items()}
        for label, one in gravest.items():
            more = self._rule.images_needed({"excess": one.details.judged}, len(data))
            unsettled = one.details.verdict == "inconclusive"
            rulings[label] = Ruling(one.details.verdict, sizes[label], more if unsettled else None)
        rows = [one.table for one in gravest.values()]
        details = ConceptsDetails(
            concepts=[one.details for one in tested],
            searched=[data.class_names[label] for label in searched],
            too_small=sum(map(bool, short.values())),
        )
        return CausalFinding(
            cue="concepts",
            table=Table(joined(rows) if rows else {name: np.zeros(0, int) for name in _COLUMNS}),
            measures=MEASURES,
            rule=self._rule,
            class_column="target",
            rulings=rulings,
            details=details.model_dump(),
            causes=lambda _: [cause for one in tested for cause in self._causes(one, data)],
        )

    def _causes(self, tested: _Tested, data: ImageSet) -> Iterator[Cause]:
        trial, details = tested.trial, tested.details
        used = tested.used
        if not (used or offers.surely_above(details.offer, _PLAIN)):
            return
        whole = len(trial.data) == len(data)  # or else some images were not looked at
        words = "it is covered with another class's background"
        yield Cause(
            "relies" if used else "offered",
            details.sentence(CLASSES),
            [trial.concept.label],
            kind=details.id,
            name=details.name,
            evidence=details.evidence(CLASSES),
            pull=details.estimates["excess"],
            equaliser=Equaliser(*trial.equaliser(), words) if whole and used else None,
            holders=trial.data.table["id"][trial.having] if whole else None,
            breadth=2,
            specific=trial.concept.edge_share >= _AT_THE_EDGE,
            allowed=details.verdict == "measured",
        )


def _flagged(tested: Sequence[_Tested]) -> list[Concept]:
    return [one.trial.concept for one in tested if one.details.verdict == "relies"]


def _pictures(tested: Sequence[_Tested]) -> Arrays:
    each = (one.trial.pictures().items() for one in tested)
    return {f"{number}:{key}": array for number, own in enumerate(each) for key, array in own}


def _manifests(search: Search, exports: Mapping[str, Export], tested: Sequence[_Tested]) -> Arrays:
    """Each set of images as a manifest, with the flagged concepts' attribute and masks."""
    files: Arrays = {}
    for name, export in exports.items() if (flagged := _flagged(tested)[:_MOST_EXPORTED]) else ():
        objects, scores = search.scored(export[0], flagged)
        files |= exported(
            name, export, objects, dict(zip((c.id for c in flagged), scores, strict=True))
        )
    return files
