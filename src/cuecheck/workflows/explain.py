"""From a model and single images to their heat maps."""

import dataclasses
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import PrivateAttr

from cuecheck.core.errors import InputError, brief, choices, listing
from cuecheck.core.files import all_or_nothing, atomic, partials_of, printable, write_text
from cuecheck.core.hashing import fingerprint
from cuecheck.core.locks import locked
from cuecheck.core.text import counted
from cuecheck.data.decoder import Decoder, Loader
from cuecheck.data.imageset import ImageSet
from cuecheck.data.loading import UnlabelledImages
from cuecheck.engine.engine import NotFiniteError
from cuecheck.engine.identity import weights_fingerprint
from cuecheck.engine.loading import check_images
from cuecheck.engine.run import Run
from cuecheck.engine.threads import within_quota, without_spinning
from cuecheck.models.classifier import Classifier
from cuecheck.models.labels import as_number, normalised_name
from cuecheck.probing.attribution import Occlusion, attribution_for
from cuecheck.probing.binding import common_size
from cuecheck.probing.paired import as_bytes
from cuecheck.report.answer import short_name
from cuecheck.report.heat_maps import levels_of, overlay
from cuecheck.report.numbers import Titles
from cuecheck.report.page import render_explanation
from cuecheck.results import store
from cuecheck.results.explanation import (
    EXPLANATION_VERSION,
    ExplainedImage,
    ExplanationRecord,
    Scored,
    ShortcutUse,
)
from cuecheck.results.record import AuditRecord
from cuecheck.workflows import saved
from cuecheck.workflows.audit import as_classifier

RECORD_FILE, PAGE_FILE = "explanation.json", "explanation.html"

_MOST_IMAGES = 200
_ANSWERS = 3
_OCCLUSION_STEPS = 7  # finer than an audit can afford
_LEAST_SIDE = 224  # of a PNG file


class Explanation(ExplanationRecord):
    """The fields of `explanation.json`, with the arrays. It draws itself in a notebook."""

    _pixels: NDArray[np.uint8] = PrivateAttr()
    _heat: NDArray[np.float32] = PrivateAttr()

    @property
    def pixels(self) -> NDArray[np.uint8]:
        """[N, H, W, 3]: the images, resized and cropped as the model gets them."""
        return self._pixels

    @property
    def heat(self) -> NDArray[np.float32]:
        """[N, H, W]: above zero where a place speaks for the class, and below where against."""
        return self._heat

    @property
    def overlays(self) -> NDArray[np.uint8]:
        """[N, H, W, 3]: the images under their heat maps."""
        pairs = zip(self.pixels, self.heat, strict=True)
        return np.stack([overlay(pixels, levels_of(heat)) for pixels, heat in pairs])

    def __repr__(self) -> str:
        return f"<Heat maps of {self.model} for {counted(len(self.images), 'image')}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return saved.framed(render_explanation(self, self.pixels, self.overlays))


@torch.inference_mode(False)  # heat maps need gradients, wherever the caller is
def explain(
    model: Classifier | str | os.PathLike[str],
    images: Any,
    *,
    target: str | int | None = None,
    audit: AuditRecord | str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    value_range: str | Sequence[float] | None = None,
    max_pixels: int | None = None,
    loader: Loader | str | None = None,
    skip_unreadable: bool = False,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Explanation:
    """Show where `model` looks in each image, and write a page and PNG files to `out`.

    `images` is a file, a folder, a PIL image, an array or a tensor, or a list or batch of them.
    Each map is for the model's answer, or for `target`, a class's name or output index. With
    `audit`, an audit of the same model or its folder, each image that it included also gets the
    shortcuts that its answer turns on. Bad input raises `InputError`.
    """
    folder = None if out is None else Path(out).expanduser()
    audited = None if audit is None else _opened(audit)
    run = Run(device=device, precision=precision, batch_size=batch_size, cache=False, quiet=quiet)
    with locked(folder), within_quota(), without_spinning():
        earlier = _earlier(folder) if folder else None
        ours = {(folder / name).resolve() for name in _files(earlier)} if folder else set()
        given = UnlabelledImages(images, Decoder.of(value_range, max_pixels, loader), ours)
        if len(given) > _MOST_IMAGES:
            raise InputError(
                f"{len(given):,} images were given, and one page takes {_MOST_IMAGES}. Give fewer. "
                "For a whole test set, an audit's report has heat maps for each class."
            )
        data, skipped = check_images(given, skip_unreadable, run.cache, run.progress)
        model, names = _fitted(as_classifier(model), data, audited)
        output = None if target is None else _output_of(str(target), model, names, audited)
        inputs = weights_fingerprint(model), model.spec.stated(), data.table["digest"], output
        key = fingerprint(inputs)
        if earlier and earlier.fingerprint != key and not overwrite:
            raise InputError(
                f"{folder} already holds heat maps of another model, class or images. "
                "Choose another --out, or add --overwrite to replace them."
            )
        found = _explained(model, data, names, output, run, key)
        found.notes += [f"Left out {one.path}: {one.reason}." for one in skipped]
        if audited:
            _add_shortcuts(found, data, audited)
        if folder:
            _save(found, folder, _files(earlier))
    return found


def _opened(audit: AuditRecord | str | os.PathLike[str]) -> AuditRecord:
    if not isinstance(audit, AuditRecord):
        audit = store.load(saved.results_folder(audit), AuditRecord)
    if "digest" not in audit.arrays[audit.table]:
        raise InputError(
            "That audit does not record which images it included, as it is of vectors or from "
            "an earlier release. Repeat it, or leave --audit out."
        )
    return audit


def _fitted(
    model: Classifier, data: ImageSet, audit: AuditRecord | None
) -> tuple[Classifier, list[str]]:
    """The model with its size and classes settled, as in the audit; and each output's name."""
    audited_names = audit.arrays[audit.table]["class_names"].tolist() if audit else []
    model = model.asked_about(audited_names) if audit else model
    model.require_head()
    model = model.variant(spec=model.spec)  # so that nothing sticks to the caller's classifier
    if model.spec.size is None:
        size = audit.subject.model.preprocessing.shape if audit else common_size(model, data)
        model = model.variant(spec=dataclasses.replace(model.spec, size=size))
        model.notes += (f"No --size was given, so {size[0]}x{size[1]} is taken from the images.",)
    if audit is None:
        return model, list(model.class_names or (f"output {n}" for n in range(model.outputs)))
    then = audit.subject.model
    mend = "Give the MODEL and options that it had, or leave --audit out."
    if weights_fingerprint(model) != then.fingerprint:
        raise InputError(f"The audit is of other weights, those of {then.source}. {mend}")
    if model.outputs != then.outputs:
        raise InputError(
            f"The audit merged the model's {model.outputs:,} outputs into {then.outputs} "
            "categories, so its answers are not the model's own. Leave --audit out."
        )
    if model.spec != then.preprocessing:
        raise InputError(
            f"The audit prepared its images in another way ({then.preprocessing.describe()}), "
            f"and not as now ({model.spec.describe()}). {mend}"
        )
    if audit.subject.only_present_classes:
        model = model.variant(outputs=sorted(match.output for match in audit.subject.classes))
    titles = Titles(audit)
    return model, [titles[name] for name in audited_names]


def _output_of(target: str, model: Classifier, names: list[str], audit: AuditRecord | None) -> int:
    """The output that answers to a name, a synonym or a wnid, or else has that index."""
    in_data = audit.arrays[audit.table]["class_names"].tolist() if audit else []
    aliases = model.vocabulary.aliases if model.vocabulary else ()
    for known in ([[name] for name in in_data], [[name] for name in names], aliases):
        for spell in (str, normalised_name):
            fitting = [n for n, own in enumerate(known) if spell(target) in map(spell, own)]
            if len(fitting) > 1:
                raise InputError(
                    f"'{target}' fits the outputs {listing(fitting)}. Give one's number as --class."
                )
            if fitting:
                return fitting[0]
    if (number := as_number(target)) is not None and number < len(names):
        return number
    raise InputError(
        f"{model.source} has no class '{target}'. {choices(target, names)} "
        f"Or give --class an output's number, from 0 to {len(names) - 1}."
    )


def _explained(
    model: Classifier, data: ImageSet, names: list[str], output: int | None, run: Run, key: str
) -> Explanation:
    images = data.load(np.arange(len(data)), model.spec).images
    try:
        run.prepare(model, images[:2])
        chances = run.logits(model, images).softmax(1).cpu()
        targets = chances.argmax(1) if output is None else torch.full((len(data),), output)
        if isinstance(method := attribution_for(model, run), Occlusion):
            method = Occlusion(run, steps=_OCCLUSION_STEPS)
        with run.progress.task("Drawing heat maps", len(data) * method.cost.forward_images):
            heat = method(model, images, targets).numpy()
    except (NotFiniteError, RuntimeError) as error:
        raise InputError(
            f"{model.source} cannot score these images ({brief(error)}). "
            "Check that it runs on them, at this --batch-size and --device."
        ) from error

    def scored(row: int, one: int) -> Scored:
        return Scored(name=names[one], output=one, probability=round(float(chances[row, one]), 6))

    likeliest = chances.argsort(dim=1, descending=True, stable=True)[:, :_ANSWERS].tolist()
    found = Explanation(
        model=short_name(model.source, printable(model.files[0].name) if model.files else None),
        preprocessing=model.spec,
        method=method.name,
        audit=None,
        fingerprint=key,
        notes=[*model.notes, *data.notes],
        images=[
            ExplainedImage(
                path=printable(path),
                answers=[scored(row, one) for one in likeliest[row]],
                explained=scored(row, int(targets[row])),
                peak=_peak(levels_of(heat[row])),
                file=_picture_name(row + 1, path),
            )
            for row, path in enumerate(data.table["path"])
        ],
    )
    found._pixels, found._heat = as_bytes(images), heat
    return found


def _picture_name(number: int, path: str) -> str:
    """It differs from the image's own name, and from that of another image with the same."""
    stem = re.sub(r"\W+", "-", PurePath(path).stem, flags=re.ASCII)
    return f"heat-{number}-{stem[:60]}.png"


def _peak(levels: NDArray[np.float32]) -> tuple[float, float] | None:
    if not levels.any():
        return None
    down, across = (np.unravel_index(levels.argmax(), levels.shape) + np.array(0.5)) / levels.shape
    return min(round(across, 3), 0.999), min(round(down, 3), 0.999)


def _add_shortcuts(found: Explanation, data: ImageSet, audit: AuditRecord) -> None:
    """An image is known by its content, since `cat/1.jpg` may be a training and a test image."""
    found.audit = audit.subject.data.source
    digests, columns = audit.arrays[audit.table]["digest"], store.image_columns(audit)
    for image, digest in zip(found.images, data.table["digest"], strict=True):
        copies = np.flatnonzero(digests == digest).tolist()
        named = [n for n in copies if Path(image.path).as_posix().endswith(str(columns["path"][n]))]
        for row in (named or copies)[:1]:
            image.label = Titles(audit)[columns["label"][row]]
            image.shortcuts = [
                ShortcutUse(
                    key=key,
                    verdict=shortcut.verdict,
                    sentence=shortcut.sentence,
                    has=columns[f"has:{key}"][row],
                    turns_on=columns[f"turns_on:{key}"][row],
                )
                for key, shortcut in zip(store.shortcut_keys(audit), audit.shortcuts, strict=True)
            ]


def _earlier(folder: Path) -> ExplanationRecord | None:
    """The record in `folder`, or one that a kill kept from its name after its files had theirs."""
    for file in (record := folder / RECORD_FILE, *partials_of(record)):
        with suppress(InputError):
            return store.read_json(file, ExplanationRecord, "explanation", EXPLANATION_VERSION)
    return None


def _files(record: ExplanationRecord | None) -> set[str]:
    return {RECORD_FILE, PAGE_FILE, *(image.file for image in record.images)} if record else set()


def _save(found: Explanation, folder: Path, ours: set[str]) -> None:
    """Replaces or removes only `ours`, the files that the folder's earlier record names."""
    for name in sorted(_files(found) - ours):
        if os.path.lexists(folder / name):
            raise saved.in_the_way(folder / name)
    overlays, zoom = found.overlays, -(-_LEAST_SIDE // max(found.preprocessing.shape))
    try:
        with all_or_nothing():
            for image, pixels in zip(found.images, overlays, strict=True):
                with atomic(folder / image.file) as file:
                    Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1)).save(file, "png")
            write_text(folder / PAGE_FILE, render_explanation(found, found.pixels, overlays))
            write_text(folder / RECORD_FILE, store.to_json(found))
        saved.remove(folder, [folder / name for name in ours - _files(found)])
    except OSError as error:
        raise InputError(
            f"{folder} cannot be written: {error.strerror}. Make room, or choose another --out."
        ) from error
