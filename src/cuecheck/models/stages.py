"""The submodules at which a network leaves each of its spatial resolutions."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node


class _Map(NamedTuple):
    maker: nn.Module
    resolution: tuple[int, ...]
    node: Node | None  # as it was made; an in-place activation later gives the tensor another


def find_stages(
    module: nn.Module, forward: Callable[[Tensor], Tensor], images: Tensor
) -> list[nn.Module]:
    """`forward` runs `module`. A map that a skip path bypasses belongs to the next stage."""
    calls: Counter[nn.Module] = Counter()
    maps: list[_Map] = []

    def note(part: nn.Module, _: object, output: object) -> None:
        calls[part] += 1
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[2:] != (1, 1):
            maps.append(_Map(part, tuple(output.shape[2:]), output.grad_fn))

    hooks = [
        part.register_forward_hook(note)
        for part in module.modules()
        if part is not module and not isinstance(part, torch.jit.ScriptModule)
    ]
    try:
        with torch.enable_grad():
            images = images.clone().requires_grad_()
            end = forward(images).grad_fn
    finally:
        for hook in hooks:
            hook.remove()
    # Attention weights and channels-last tokens have four axes too.
    resolutions = {made.resolution for made in maps if isinstance(made.maker, nn.Conv2d)}
    stages: dict[tuple[int, ...], nn.Module] = {}
    for made in reversed(maps):  # a module finishes after its parts, so the outermost comes first
        wanted = made.resolution in resolutions and made.resolution not in stages
        if wanted and calls[made.maker] == 1 and not _bypassed(made.node, end, images):
            stages[made.resolution] = made.maker
    return list(reversed(stages.values()))


def _bypassed(node: Node | None, end: Node | None, images: Tensor) -> bool:
    """Whether a path leads from the images to `end` without passing through `node`."""
    seen, waiting = {node, None}, [end]
    while waiting:
        if (here := waiting.pop()) is None or here in seen:
            continue
        if getattr(here, "variable", None) is images:
            return True
        seen.add(here)
        waiting += [earlier for earlier, _ in here.next_functions]
    return False
