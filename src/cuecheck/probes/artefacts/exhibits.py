"""What the report shows of each region: its copies, where they sit, and what pasting it does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cuecheck.core.files import Arrays
from cuecheck.data.imageset import ImageSet
from cuecheck.data.splitting import balanced_sample, chunks
from cuecheck.evidence.pictures import as_bytes, examples
from cuecheck.interventions.matching import Field
from cuecheck.interventions.overlay import found_stamp
from cuecheck.models.classifier import Classifier
from cuecheck.probes.artefacts.proving import Proof, edits_of
from cuecheck.results.finding import EXAMPLES, as_file
from cuecheck.runtime.run import Run

_COPIES_SHOWN = 5
_COUNTED_PIXELS = 1000 * 224 * 224
_MOST_COUNTED = 3000
_GRID = 16


def census(
    proofs: Sequence[Proof], model: Classifier, data: ImageSet, run: Run
) -> list[dict[str, Any]]:
    """For each, its copies in every class, and how often each cell of a grid holds its own."""
    shape, labels = model.spec.shape, data.table["label"]
    most = min(_COUNTED_PIXELS // (shape[0] * shape[1]), _MOST_COUNTED)
    spread = balanced_sample(data.table, np.arange(len(data)), most, run.seed_for("census"))
    rows = np.unique(np.concatenate([spread, *(proof.sample.held_own for proof in proofs)]))
    held = np.zeros((len(proofs), len(data)), bool)
    covers = torch.zeros(len(proofs), 1, *shape)
    for part in chunks(rows, 4 * run.batch_size(model.spec)) if proofs else ():
        field = Field(data.load(part, model.spec).images)
        for number, proof in enumerate(proofs):
            copies, places = proof.candidate.mark.find(field)
            held[number, part] = copies.numpy()
            own = copies & torch.from_numpy(labels[part] == proof.sample.label)
            covers[number] += proof.candidate.mark.cover(places[own], shape).sum(0)
    totals, entries = np.bincount(labels[rows]), []
    for proof, holding, cover in zip(proofs, held, covers, strict=True):
        counts = np.bincount(labels[holding], minlength=len(totals))
        grid = torch.nn.functional.adaptive_avg_pool2d(cover, _GRID)[0].double()
        listed = [c for c in np.flatnonzero(totals) if counts[c] or c == proof.sample.label]
        entries.append(
            {
                "copies": {data.class_names[c]: [int(counts[c]), int(totals[c])] for c in listed},
                "counted": len(rows),
                "map": (grid / max(counts[proof.sample.label], 1)).numpy().round(2).tolist(),
            }
        )
    return entries


def gallery(proof: Proof, model: Classifier, data: ImageSet, run: Run, prefix: str) -> Arrays:
    """Its source and held-out images that hold it, with its places; and others with it pasted."""
    sample, mark = proof.sample, proof.candidate.mark
    field = Field(data.load(sample.held_own, model.spec).images)
    copies, places = mark.find(field)
    shown = copies.nonzero()[:_COPIES_SHOWN, 0]
    source = data.load([proof.candidate.source], model.spec).images
    edits = {"clean": None, **edits_of(model, data, sample, proof.candidate)}
    pasted = examples(model, data.select(sample.held_others), run, edits, count=2)[EXAMPLES]
    arrays = {
        "copies": as_bytes(torch.cat([source, field.images[shown]])),
        "copy_places": np.concatenate([mark.places[:1], places[shown].numpy()]),
        "picture": as_bytes(torch.from_numpy(mark.rgba)[None])[0],
        **pasted,
    }
    return {prefix + name: values for name, values in arrays.items()}


def stamp(proof: Proof, shape: tuple[int, int], name: str, prefix: str) -> Arrays:
    """A file for users, and all that it takes to find the mark again."""
    mark = proof.candidate.mark
    png = found_stamp(mark.rgba, mark.places, mark.place is not None, shape)
    return {**as_file(name, png), **mark.arrays(prefix)}
