"""A training run's state as plain arrays, for the cache."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from cuecheck.core.files import Arrays


def packed(prefix: str, tensors: Mapping[str, Tensor]) -> Arrays:
    return {f"{prefix}:{name}": t.detach().cpu().numpy().copy() for name, t in tensors.items()}


def unpacked(prefix: str, arrays: Arrays) -> dict[str, Tensor]:
    return {
        name.removeprefix(f"{prefix}:"): torch.from_numpy(np.array(values))
        for name, values in arrays.items()
        if name.startswith(f"{prefix}:")
    }


def state_of(parts: nn.Module, optimisers: Sequence[torch.optim.Optimizer]) -> Arrays:
    arrays = packed("parts", parts.state_dict())
    for number, optimiser in enumerate(optimisers):
        moments = {
            f"{index}.{name}": value
            for index, state in optimiser.state_dict()["state"].items()
            for name, value in state.items()
            if isinstance(value, Tensor)
        }
        arrays |= packed(f"optimiser {number}", moments)
    return arrays


def restore(arrays: Arrays, parts: nn.Module, optimisers: Sequence[torch.optim.Optimizer]) -> None:
    parts.load_state_dict(unpacked("parts", arrays))
    for number, optimiser in enumerate(optimisers):
        weights = [weight for group in optimiser.param_groups for weight in group["params"]]
        state: dict[int, dict[str, Tensor]] = {}
        for key, value in unpacked(f"optimiser {number}", arrays).items():
            index, _, name = key.partition(".")
            if value.shape == weights[int(index)].shape:  # fused Adam assumes the weight's layout
                value = torch.empty_like(weights[int(index)]).copy_(value)
            state.setdefault(int(index), {})[name] = value
        optimiser.load_state_dict({**optimiser.state_dict(), "state": state})
