"""Which image sets get a manifest with their slices, and those files."""

from pathlib import Path

from cuecheck.core.errors import InputError, listing
from cuecheck.core.files import Arrays
from cuecheck.core.text import counted
from cuecheck.data.groups import SLICE
from cuecheck.data.imageset import FileImages, ImageSet
from cuecheck.data.splitting import Index
from cuecheck.evidence import further
from cuecheck.models.classifier import Classifier
from cuecheck.probes.slices.dividing import Divided, assigned
from cuecheck.probes.slices.export import Listing, listing_of
from cuecheck.results.finding import as_file
from cuecheck.runtime.run import Run

_MOST_UNASKED = 100_000  # training images

Export = tuple[FileImages, Listing]


def exports_of(asked: Path | None, data: ImageSet, run: Run) -> tuple[dict[str, Export], list[str]]:
    """The audited images and the training images, if known; and notes for the user."""
    sets = {"audited": data}
    notes: list[str] = []
    mend = "For the training images' slices, add --set slices.train=DATA."
    try:
        train = further.training_set(asked, data)
        if train is None or (len(train) > _MOST_UNASKED and not asked):
            notes.append(mend)
        else:
            further.by_name(train, data)  # refuses a set that shares no class
            sets["train"], notes = further.checked(train.without_masks(), run)
            notes.append(f"The training images are those of {train.source}.")
    except InputError as error:
        if asked:
            raise
        notes.append(f"The training images get no slices: {error}")
    exports = {}
    for name, one in sets.items():
        if not isinstance(one, FileImages):
            notes.append(f"{one.source} is not a set of files, so it gets no manifest.")
            continue
        exports[name] = one, listing_of(one)
        if lost := exports[name][1].listable.count(False):
            notes.append(f"{name}.csv lacks {counted(lost, 'image')} that no CSV can name.")
    if list(data.class_order) != sorted(data.class_order):
        order = listing(data.class_order, 16)
        notes.append(f"A manifest has no class order, so give it with --classes: {order}.")
    return exports, notes


def manifests(
    body: Classifier,
    run: Run,
    exports: dict[str, Export],
    divided: list[Divided],
    data: ImageSet,
    slices: Index,
) -> Arrays:
    mixtures = {data.class_names[one.label]: one.mixture for one in divided}
    files: Arrays = {}
    for name, (images, listed) in exports.items():
        with run.progress.task(f"Writing {name}.csv", len(images)):
            own = slices if name == "audited" else assigned(body, images, run, mixtures)
        files |= as_file(f"{name}.csv", listed.with_column(SLICE, [str(n + 1) for n in own]))
    return files
