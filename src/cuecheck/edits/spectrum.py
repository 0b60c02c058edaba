"""Filtering images in the Fourier domain, and reading the files that hold frequency masks."""

import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuecheck.core.errors import InputError, brief, listing
from cuecheck.core.spec import Colour
from cuecheck.results.store import read_versioned


def gain_of(mask: Tensor) -> Tensor:
    """Turns a centred mask into gains for `rfft2`, averaging it with its conjugate mirror.

    That equals masking the whole spectrum and keeping the real part of the image.
    """
    natural = torch.fft.ifftshift(mask.float(), dim=(-2, -1))
    mirrored = natural.flip(-2, -1).roll((1, 1), dims=(-2, -1))
    gain: Tensor = ((natural + mirrored) / 2)[..., : mask.shape[-1] // 2 + 1]
    return gain.contiguous()


@dataclass(frozen=True)
class Fourier:
    """Filters around the model's mean, which equals filtering after normalisation."""

    shape: tuple[int, int]
    mean: Colour

    def spectra(self, images: Tensor) -> Tensor:
        """Transforms images of [N, 3, H, W] to half spectra of [N, 3, H, W // 2 + 1]."""
        spectra: Tensor = torch.fft.rfft2((images - self._mean(images)).contiguous())
        return spectra

    def images(self, spectra: Tensor) -> Tensor:
        images: Tensor = torch.fft.irfft2(spectra, s=self.shape)
        return images + self._mean(images)

    def filtered(self, spectra: Tensor, gain: Tensor) -> Tensor:
        """The images of `spectra` under one gain for all, or one each. They may leave [0, 1]."""
        return self.images(spectra * gain.unsqueeze(-3))

    def _mean(self, like: Tensor) -> Tensor:
        return like.new_tensor(self.mean)[:, None, None]


def filtered(images: Tensor, masks: Tensor, mean: Colour = (0.0, 0.0, 0.0)) -> Tensor:
    """Keeps only the frequencies of a centred mask: one for all the images, or one for each."""
    fourier = Fourier((masks.shape[-2], masks.shape[-1]), mean)
    return fourier.filtered(fourier.spectra(images), gain_of(masks).to(images.device))


def read_masks(path: Path, classes: Mapping[int, str], shape: tuple[int, int]) -> Tensor:
    """Reads a mask for each of `classes`, as [C, H, W], from an audit or the papers' pickle.

    `classes` names each class by its index in the module, which the papers' files use.
    """
    masks = _by_index(path, classes)
    if missing := [name for index, name in classes.items() if index not in masks]:
        raise InputError(
            f"{path} has no mask for {listing(missing)}. "
            "Choose the classes that it covers with frequency.classes, or make masks for all with "
            "--probe frequency."
        )
    return torch.stack([_binary(path, name, masks[i], shape) for i, name in classes.items()])


def covered_classes(path: Path, classes: Mapping[int, str]) -> dict[int, str]:
    """Those of `classes` that the file has a mask for."""
    masks = _by_index(path, classes)
    return {index: name for index, name in classes.items() if index in masks}


def _by_index(path: Path, classes: Mapping[int, str]) -> dict[int, Any]:
    if not path.is_file():
        raise InputError(
            f"{path} is not a file. Give the papers' pickle, or the masks.npz of an audit with "
            "--probe frequency."
        )
    return _ours(path, classes) if path.suffix.lower() == ".npz" else _authors(path)


def _ours(path: Path, classes: Mapping[int, str]) -> dict[int, Any]:
    arrays = read_versioned(path)
    if not {"class_names", "masks"} <= arrays.keys():
        raise InputError(f"{path} lacks class_names or masks. Use an audit's frequency/masks.npz.")
    by_name = dict(zip(arrays["class_names"].tolist(), arrays["masks"], strict=False))
    return {index: by_name[name] for index, name in classes.items() if name in by_name}


def _authors(path: Path) -> dict[int, Any]:
    try:
        content = _ArraysOnly(io.BytesIO(path.read_bytes())).load()
        if not isinstance(content, Mapping):
            raise TypeError(f"it holds a {type(content).__name__}")
        return {int(label): value for label, value in content.items()}
    except Exception as error:
        raise InputError(
            f"{path} is not a mask file ({brief(error)}). "
            "It should be a pickled dictionary from class index to lists or NumPy arrays."
        ) from error


def _binary(path: Path, name: str, value: Any, shape: tuple[int, int]) -> Tensor:
    try:
        mask = np.asarray(value, dtype=np.float64)
    except (ValueError, TypeError):
        mask = np.empty(0)
    if mask.ndim == 3 and len(mask):  # HFSS lists a class's survivors, best first
        mask = mask[0]
    if mask.shape != shape:
        raise InputError(
            f"{path}: the mask for '{name}' has the shape {mask.shape}, but the model takes "
            f"{shape}. Use masks found at this size, or change --size."
        )
    if not np.isin(mask, (0, 1)).all():
        raise InputError(f"{path}: the mask for '{name}' is not all 0 and 1. Threshold it first.")
    return torch.from_numpy(mask == 1)


class _ArraysOnly(pickle.Unpickler):
    """Builds containers, numbers and NumPy arrays, and refuses all else."""

    _ALLOWED = frozenset(
        {("numpy", "ndarray"), ("numpy", "dtype"), ("collections", "OrderedDict")}
        | {("_codecs", "encode")}  # how protocol 2 spells bytes
        | {("numpy._core.multiarray", "_reconstruct"), ("numpy._core.multiarray", "scalar")}
        | {("numpy._core.numeric", "_frombuffer")}
    )

    def find_class(self, module: str, name: str) -> Any:
        current = module.replace("numpy.core.", "numpy._core.")
        if (current, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(current, name)
