"""A PEFT adapter, such as LoRA, merged into the transformers model that it was trained on."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from cuecheck.core.errors import InputError, brief, listing
from cuecheck.models.sources import hushed

CONFIG = "adapter_config.json"
HEAD = re.compile(r"(\w+_)?classifier\.")


class Adapter:
    def __init__(self, name: str, base: str | None) -> None:
        try:
            import peft
        except ImportError as error:
            raise InputError(
                f"hf:{name} is an adapter, which needs the peft library. Run: pip install peft"
            ) from error
        self._peft: Any = peft
        self.name, self.config = name, self._peft.PeftConfig.from_pretrained(name)
        self.base = self._located(base or self.config.base_model_name_or_path)
        weights = self._peft.load_peft_weights(name, device="cpu")
        self.weights: dict[str, Tensor] = {
            key.removeprefix("base_model.model."): tensor for key, tensor in weights.items()
        }

    @property
    def outputs(self) -> int | None:
        """Of the head that was saved with it, if one was."""
        heads = [key for key in self.weights if HEAD.match(key) and "lora_" not in key]
        layers = sorted(key for key in heads if self.weights[key].ndim == 2)
        return len(self.weights[layers[-1]]) if layers else None

    def merged_into(self, module: Any) -> Any:
        if getattr(self.config, "megatron_config", None):  # it names a module to import
            self.config.megatron_config = None
        try:
            with hushed("peft", "transformers"):
                adapted = self._peft.PeftModel(module, self.config)
                loading = adapted.load_adapter(self.name, "default", torch_device="cpu")
                merged = adapted.merge_and_unload()
        except Exception as error:
            raise self._misfit(brief(error)) from error
        # PEFT only warns of these, and the model would then be the base's or partly random.
        if unmatched := [*loading.missing_keys, *loading.unexpected_keys]:
            raise self._misfit(f"only one of them has {listing(unmatched, 2)}")
        return merged.requires_grad_(True).eval()

    def _misfit(self, cause: str) -> InputError:
        return InputError(
            f"The adapter hf:{self.name} does not fit {self.base} ({cause}). "
            "Name the model that it was trained on with --model-arg base=NAME_OR_FOLDER."
        )

    def _located(self, base: str | None) -> str:
        """A relative path starts from where training ran, which is often above the adapter."""
        if not base:
            raise InputError(
                f"{Path(self.name, CONFIG)} does not name the model that it adapts. "
                "Add --model-arg base=NAME_OR_FOLDER."
            )
        starts = [Path(), *Path(self.name).absolute().parents] if Path(self.name).is_dir() else []
        found = (start / base for start in starts if (start / base / "config.json").is_file())
        return str(next(found, base))
