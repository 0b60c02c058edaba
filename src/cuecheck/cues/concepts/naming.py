"""Names for concepts, from SigLIP (Zhai et al., 2023). No verdict rests on a name."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cuecheck.core.errors import InputError, UnmetNeedError, brief
from cuecheck.core.files import read_text
from cuecheck.core.hashing import fingerprint
from cuecheck.cues.concepts.view import Role
from cuecheck.engine.run import Run
from cuecheck.models.sources import silenced

DEFAULT_MODEL = "google/siglip-base-patch16-224"
SIDE = 224
_WORDS_AT_ONCE = 32
_ONLY_THINGS = "# From here on, no name is given to a place."


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("transformers", "sentencepiece")))


@dataclass(frozen=True)
class Vocabulary:
    words: Sequence[str]
    for_places: int  # the first so many may name a place, and all may name a companion

    @classmethod
    def read(cls, file: Path | None) -> "Vocabulary":
        """One name on each line. Empty lines, and lines that start with #, are left out."""
        built_in = resources.files(__package__) / "vocabulary.txt"
        text = read_text(file) if file else built_in.read_text("utf-8")
        places, words = (
            list(
                dict.fromkeys(
                    w for line in part.splitlines() if (w := line.strip()) and w[0] != "#"
                )
            )
            for part in (text.partition(_ONLY_THINGS)[0], text)
        )
        if len(places) < 2:
            raise InputError(f"{file} has fewer than two names to choose from. Give one a line.")
        return cls(words, len(places))


@torch.inference_mode()
def names_for(
    views: Sequence[tuple[Role, Tensor]], vocabulary: Vocabulary, name: str, run: Run
) -> list[str]:
    """The word that best fits each concept's [N, 3, SIDE, SIDE] pictures."""
    try:
        import transformers

        transformers.logging.disable_progress_bar()
        with silenced("transformers"):
            network = transformers.AutoModel.from_pretrained(name).eval().to(run.device)
            tokeniser = transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:
        raise UnmetNeedError(
            f"The concepts have no names, since {name} cannot be loaded ({brief(error)}). On a "
            f"machine with a network, run `hf download {DEFAULT_MODEL} --local-dir siglip`, copy "
            "that folder here, and add --set concepts.name_model=siglip."
        ) from error
    texts, names = _embedded(vocabulary.words, network, tokeniser, run), []
    size = network.config.vision_config.image_size
    with run.progress.task("Naming concepts", len(views)):
        for role, pictures in views:
            pixels = functional.interpolate(2 * pictures - 1, (size, size), mode="bilinear")
            seen = network.vision_model(pixels.to(run.device)).pooler_output.cpu()
            fitting = texts[: vocabulary.for_places] if role == "place" else texts
            scores = fitting @ functional.normalize(seen, dim=1).mean(0)
            names.append(vocabulary.words[int(scores.argmax())])
            run.progress.advance(1)
    return names


def _embedded(words: Sequence[str], network: Any, tokeniser: Any, run: Run) -> Tensor:
    """Each word's unit embedding, cached for this model."""
    key = fingerprint("vocabulary", list(words), network.text_model.head.weight.cpu().numpy())
    if known := run.cache.get(key):
        return torch.from_numpy(known["embeddings"])
    parts = []
    with run.progress.task("Reading the vocabulary, once", len(words)):
        for start in range(0, len(words), _WORDS_AT_ONCE):
            texts = [f"a photo of {word}." for word in words[start : start + _WORDS_AT_ONCE]]
            tokens = tokeniser(texts, padding="max_length", truncation=True, return_tensors="pt")
            parts.append(network.text_model(tokens["input_ids"].to(run.device)).pooler_output.cpu())
            run.progress.advance(len(texts))
    embeddings = functional.normalize(torch.cat(parts), dim=1)
    run.cache.put(key, {"embeddings": embeddings.numpy()})
    return embeddings
