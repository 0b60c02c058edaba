"""Exact and near copies, in N log N time.

An image's sketch is its lowest cosine frequencies, each weighted by its frequency so that detail
counts as much as layout. Sketches are sorted by random hyperplane hashes (Charikar, 2002), and
only neighbours in those orders are compared.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuecheck.core.files import Arrays
from cuecheck.data.splitting import Index, chunks
from cuecheck.scanning import SIDE, Floats

_KEPT = 16  # frequencies each way
_HASHED = 8
_ORDERS, _NEIGHBOURS = 16, 4
_MOST_BITS_APART = 36  # of 256; copies differ in under half as many
_BLOCK = 4096

# Distances are between sketches of unit length.
_DISTANCE = 0.25
_CLEARANCE = 3.0  # how much nearer a copy must be than any mere look-alike
_PIXELS, _FREQUENCIES = 120, 30  # detail that is spread over fewer must match more closely
_CROWD = 6  # more look-alikes than this may only share a template, such as a frame
_UNCHANGED = 0.4  # grey levels; a difference below it is all that saving again does
_LEAST_DETAIL = 1.5  # grey levels; below it, a sketch holds little but rounding
_COLOUR = 6.0  # levels by which coarse colour may differ

_COSINES = np.cos(np.pi * np.outer(np.arange(_KEPT), np.arange(SIDE) + 0.5) / SIDE)
_COSINES = (_COSINES / np.linalg.norm(_COSINES, axis=1, keepdims=True)).astype(np.float32)
_RADII = np.hypot(*np.mgrid[:_KEPT, :_KEPT])
_WEIGHTS = (np.interp(_RADII, (1.5, 2, 9, 18), (0, 0.2, 1, 0.3)) / SIDE).astype(np.float32)


def sketch(planes: Floats, shorter_sides: Index) -> Arrays:
    """Describes thumbnails of [3, N, SIDE, SIDE] by their low frequencies and coarse colour."""
    coarse = _COSINES[:2] @ (planes @ _COSINES[:2].T) / SIDE
    colour = coarse.transpose(1, 0, 2, 3).reshape(planes.shape[1], -1)
    # Resizing and compression disturb a large image's sketch less.
    slack = (SIDE / shorter_sides).clip(0.4, 1)
    weighted = _COSINES @ (planes[0] @ _COSINES.T) * _WEIGHTS
    return {**_described(weighted), "colour": colour, "slack": slack}


def _described(weighted: Floats) -> Arrays:
    length = np.linalg.norm(weighted, axis=(1, 2))
    unit = weighted / np.maximum(length, 1e-6)[:, None, None]
    # The participation ratio: how many equal parts the energy amounts to.
    pixels, frequencies = (
        1 / np.maximum(np.square(np.square(parts)).sum((1, 2)), 1e-6)
        for parts in (_COSINES.T @ unit @ _COSINES, unit)
    )
    richness = np.minimum(pixels / _PIXELS, frequencies / _FREQUENCIES).clip(0, 1)
    return {"sketch": unit.astype(np.float16), "detail": length, "richness": richness}


def find_copies(digests: NDArray[Any], sketches: Arrays) -> Index:
    """For each image, the first row of its set of copies."""
    _, firsts, same_file = np.unique(digests, return_index=True, return_inverse=True)
    one, other, distance, same = _compared(np.sort(firsts), sketches)
    alike = distance <= _DISTANCE
    sets = linked(np.arange(len(digests)), one[alike], other[alike])
    crowded = np.bincount(sets)[sets] > _CROWD
    same &= ~crowded[one] | (distance * sketches["detail"][one] < _UNCHANGED)
    copies = linked(firsts[same_file], one[same], other[same])
    if not len(rows := np.flatnonzero(crowded)):
        return copies
    # A crowd's members are copies only if they still match without what all of them have.
    crowd, sizes = np.unique(sets[rows], return_inverse=True, return_counts=True)[1:]
    own = sketches["sketch"][rows] * sketches["detail"][rows, None, None]
    common = np.zeros((len(sizes), _KEPT, _KEPT), np.float32)
    np.add.at(common, crowd, own / sizes[crowd, None, None].astype(np.float32))
    rest = {name: sketches[name][rows] for name in ("colour", "slack")}
    one, other, _, same = _compared(np.arange(len(rows)), rest | _described(own - common[crowd]))
    same &= crowd[one] == crowd[other]
    return linked(copies, rows[one[same]], rows[other[same]])


def candidates(sketches: NDArray[Any]) -> tuple[Index, Index]:
    """Pairs of rows whose hashes are close; never more than a fixed number for each row."""
    count, width = len(sketches), _HASHED**2
    # Fixed, so that the seed never changes which copies are found.
    planes = np.random.default_rng(0).standard_normal((width, 32 * _ORDERS), np.float32)
    signs = [
        np.packbits(sketches[rows].reshape(-1, width).astype(np.float32) @ planes > 0, axis=1)
        for rows in chunks(np.arange(count), _BLOCK)
    ]
    keys = np.concatenate(signs).view(np.uint32)
    words = keys.view(np.uint64)[:, :4].T.copy()
    found = []
    for key in keys.T:
        order = np.argsort(key, kind="stable")
        ordered = words[:, order]
        for step in range(1, _NEIGHBOURS + 1):
            apart = np.bitwise_count(ordered[:, step:] ^ ordered[:, :-step]).sum(0, np.int16)
            near = np.flatnonzero(apart <= _MOST_BITS_APART)
            one, other = order[near], order[near + step]
            found.append(np.minimum(one, other) * count + np.maximum(one, other))
    one, other = np.divmod(np.unique(np.concatenate(found)), max(count, 1))
    return one, other


def _compared(rows: Index, sketches: Arrays) -> tuple[Index, Index, Floats, NDArray[np.bool_]]:
    """Similar pairs among `rows`, their distance, and whether they are copies.

    Simple pictures can be alike by chance, so they must be nearer to count.
    """
    rows = rows[sketches["detail"][rows] >= _LEAST_DETAIL]
    one, other = (rows[each] for each in candidates(sketches["sketch"][rows, :_HASHED, :_HASHED]))
    distance = np.concatenate(
        [_apart(sketches["sketch"], one[p], other[p]) for p in chunks(np.arange(len(one)), _BLOCK)]
    )
    allowed = _DISTANCE * np.minimum(sketches["richness"][one], sketches["richness"][other])
    allowed *= np.maximum(sketches["slack"][one], sketches["slack"][other])
    unlike = distance > _DISTANCE
    look_alike = np.full(len(sketches["detail"]), np.inf)
    for rows in (one, other):
        np.minimum.at(look_alike, rows[unlike], distance[unlike])
    allowed = np.minimum(allowed, np.minimum(look_alike[one], look_alike[other]) / _CLEARANCE)
    same = distance <= allowed
    colours = np.abs(sketches["colour"][one[same]] - sketches["colour"][other[same]])
    same[np.flatnonzero(same)] = colours.max(1) <= _COLOUR
    return one, other, distance, same


def _apart(sketches: NDArray[Any], one: Index, other: Index) -> Floats:
    difference = sketches[one].astype(np.float32) - sketches[other]
    return np.asarray(np.sqrt(np.einsum("ijk,ijk->i", difference, difference)))


def linked(firsts: Index, one: Index, other: Index) -> Index:
    """Joins the sets of each pair `one[i]`, `other[i]` (union-find).

    `firsts` gives each row the first row of its set, and so does the result.
    """
    firsts = firsts.copy()
    while (apart := firsts[one] != firsts[other]).any():
        ends = firsts[one[apart]], firsts[other[apart]]
        np.minimum.at(firsts, np.maximum(*ends), np.minimum(*ends))
        while ((roots := firsts[firsts]) != firsts).any():
            firsts = roots
    return firsts
