"""DINOv2 (Oquab et al., 2023) as a helper model: a feature for each patch of an image.

It sees the whole image, however the audited model frames it, so its results serve every model.
"""

import functools
import json
import re
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary, proxy

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from timm.layers import SwiGLUPacked
from timm.models.vision_transformer import Block, VisionTransformer, checkpoint_filter_fn
from torch import Tensor, nn
from torch.nn import functional

from cuecheck.core.errors import UnmetNeedError, brief
from cuecheck.core.files import Arrays
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec, resized
from cuecheck.core.table import Table
from cuecheck.data.imageset import ImageSet, TensorImages
from cuecheck.data.splitting import Index, chunks
from cuecheck.engine.run import Run

DEFAULT_MODEL = "facebook/dinov2-small"
GRID = 14  # patches along each side

_REVISION = 1  # of what is cached
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BLOCK, _MOST_HELD = 16, 4000  # images
_MAP_SIDE = 128
# From the names in transformers' checkpoints to timm's.
_RENAMED = {
    r"^dinov2\w*\.": "",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"weights_in": "w12",
    r"weights_out": "w3",
    r"^layernorm": "norm",
}


@dataclass(frozen=True)
class Patches:
    """What the backbone makes of N images, each of P patches."""

    features: Tensor  # [N, P, D], each of length 1
    attention: Tensor  # [N, P]: the class token's, in the last layer


class Dino(nn.Module):
    """Takes [N, 3, H, W] images from 0 to 1, and returns their patch tokens and attention."""

    def __init__(self, transformer: VisionTransformer) -> None:
        super().__init__()
        self.transformer, self.side = transformer, transformer.patch_embed.img_size[0]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        images = functional.interpolate(images, (self.side,) * 2, mode="bilinear", antialias=True)
        mean, std = (images.new_tensor(values)[:, None, None] for values in (_MEAN, _STD))
        last, skipped = self.transformer.blocks[-1].attn, self.transformer.num_prefix_tokens
        projected: list[Tensor] = []
        with last.qkv.register_forward_hook(lambda _, __, output: projected.append(output)):
            tokens = self.transformer.forward_features((images - mean) / std)
        query, key, _ = projected[0].unflatten(2, (3, last.num_heads, -1)).unbind(2)
        scores = torch.einsum("nhd,nphd->nhp", query[:, 0], key) * last.scale
        return tokens[:, skipped:], scores.softmax(2).mean(1)[:, skipped:]


class Backbone:
    """Each image is sent through the network once, and then found in the cache by its content."""

    def __init__(self, name: str, run: Run) -> None:
        self.name, self._run = name, proxy(run)  # or `_LOADED` would keep the run alive
        self.network = load_network(name).to(run.device)
        self._key = fingerprint(_REVISION, [p.cpu().numpy() for p in self.network.parameters()])
        self._held: dict[str, Arrays] = {}

    def patches(self, data: ImageSet) -> Patches:
        """Of all of a small set at once."""
        parts = [part for _, part in self.blocks(data)]
        features = torch.cat([part.features for part in parts])
        return Patches(features, torch.cat([part.attention for part in parts]))

    def blocks(self, data: ImageSet) -> Iterator[tuple[Index, Patches]]:
        """Of a few rows at a time, so that memory stays flat."""
        data, blocks = data.unedited().without_masks(), chunks(np.arange(len(data)), _BLOCK)
        keys = [fingerprint(self._key, digest) for digest in data.table["digest"].tolist()]

        def work(number: int) -> list[Arrays]:
            rows = blocks[number]
            found = {keys[row]: self._recalled(keys[row]) for row in rows}
            if new := [row for row in rows if not found[keys[row]]]:
                found |= zip((keys[row] for row in new), self._computed(data, new), strict=True)
                # So many features are as good as the picture, so --no-images saves none.
                for key in (keys[row] for row in new if self._run.keeps_patches):
                    self._run.cache.put(key, found[key])
            return [found[keys[row]] for row in rows]

        topic = self._key, data.fingerprint()
        progress, seen = self._run.progress, all(key in self._held for key in keys)
        with nullcontext() if seen else progress.task(f"Describing with {self.name}", len(data)):
            for rows, each in zip(blocks, self._run.shared(topic, len(blocks), work), strict=True):
                if len(self._held) < _MOST_HELD:
                    self._held |= zip((keys[row] for row in rows), each, strict=True)
                features, attention = (
                    torch.from_numpy(np.stack([one[name] for one in each])).float()
                    for name in ("features", "attention")
                )
                progress.advance(0 if seen else len(rows))
                yield rows, Patches(functional.normalize(features, dim=2), attention)

    def _recalled(self, key: str) -> Arrays:
        return self._held.get(key) or self._run.cache.get(key) or {}

    @torch.inference_mode()
    def _computed(self, data: ImageSet, rows: list[int]) -> list[Arrays]:
        images = whole_images(data, np.array(rows), self.network.side).to(self._run.device)
        tokens, attention = (part.cpu() for part in self.network(images))
        levels = (127 * tokens / tokens.abs().amax(2, keepdim=True)).round().char().numpy()
        return [
            {"features": f, "attention": a} for f, a in zip(levels, attention.numpy(), strict=True)
        ]


_LOADED: WeakKeyDictionary[Run, dict[str, Backbone]] = WeakKeyDictionary()


def load_backbone(name: str, option: str, run: Run) -> Backbone:
    """Raises `UnmetNeedError` if it is not at hand. `option` is how to name a folder."""
    loaded = _LOADED.setdefault(run, {})
    if name not in loaded:
        try:
            loaded[name] = Backbone(name, run)
        except Exception as error:
            raise UnmetNeedError(
                f"The helper model {name} cannot be loaded ({brief(error)}). On a machine with a "
                f"network, run `hf download {DEFAULT_MODEL} --local-dir dinov2`, copy that folder "
                f"here, and add {option}=dinov2."
            ) from error
    return loaded[name]


def load_network(name: str) -> Dino:
    """A DINOv2 checkpoint in transformers' format, read by timm so that it needs no extra."""
    folder = Path(name).expanduser()
    fetch = folder.joinpath if folder.is_dir() else functools.partial(hf_hub_download, name)
    config = json.loads(Path(fetch("config.json")).read_text("utf-8"))
    weights = {}
    for key, tensor in load_file(fetch("model.safetensors")).items():
        for old, new in _RENAMED.items():
            key = re.sub(old, new, key)
        weights[key] = tensor
    for key in [key for key in weights if ".query." in key]:
        parts = [weights.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(parts)
    gated = config.get("use_swiglu_ffn")
    with torch.random.fork_rng(devices=[]):
        network = VisionTransformer(
            img_size=GRID * config["patch_size"],
            patch_size=config["patch_size"],
            embed_dim=config["hidden_size"],
            depth=config["num_hidden_layers"],
            num_heads=config["num_attention_heads"],
            mlp_ratio=(len(weights[f"blocks.0.mlp.{'w12' if gated else 'fc1'}.bias"]) + 0.5)
            / config["hidden_size"],
            reg_tokens=config.get("num_register_tokens", 0),
            no_embed_class="register_tokens" in weights,
            init_values=1.0,
            num_classes=0,
            weight_init="skip",
            **({"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU} if gated else {}),
        )
    network.load_state_dict(checkpoint_filter_fn(weights, network))
    return Dino(network).eval().requires_grad_(False)


def seconds_an_image(run: Run) -> float:
    """About how long the default backbone takes, timed on one layer so that nothing is downloaded.

    It is cached, so that repeating a command with --budget repeats its plan.
    """

    def timed() -> float:
        key = fingerprint("backbone pace", run.device.type, torch.get_num_threads())
        if known := run.cache.get(key):
            return float(known["seconds"])
        with torch.random.fork_rng(devices=[]), torch.inference_mode():
            layer, paces = Block(384, 6).to(run.device), []
            for _ in range(3):
                began = time.perf_counter()
                layer(torch.ones(4, GRID**2, 384, device=run.device)).cpu()
                paces.append(12 * (time.perf_counter() - began) / 4)
        run.cache.put(key, {"seconds": np.array(np.median(paces))})
        return float(np.median(paces))

    return run.world.lead("backbone pace", timed)


def whole_images(data: ImageSet, rows: Index, side: int) -> Tensor:
    """Those rows, stretched to a square without any crop."""
    if not isinstance(data, TensorImages):
        return data.load(rows, InputSpec((side, side), interpolation="bicubic")).images
    own = InputSpec((int(data.table["height"][0]), int(data.table["width"][0])))
    images: Tensor = functional.interpolate(
        data.load(rows, own).images, (side, side), mode="bilinear", antialias=True
    )
    return images


def stretched(grid: Tensor, height: int, width: int) -> Image.Image:
    """A number for each patch, as a smooth map with the aspect ratio of an image of that size."""
    scale = min(_MAP_SIDE / min(height, width), 1)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    cells = Image.fromarray(grid.view(GRID, GRID).float().numpy())
    return cells.resize(size, Image.Resampling.BILINEAR)


def framed(grids: Tensor, rows: Table, spec: InputSpec) -> Tensor:
    """[N, P] numbers for the images `rows`, as [N, 1, H, W] maps that are framed as `spec` says."""
    maps = [
        resized(stretched(grid, height, width), spec, Image.Resampling.BILINEAR)
        for grid, height, width in zip(grids, rows["height"], rows["width"], strict=True)
    ]
    return torch.from_numpy(np.stack(maps))[:, None]
