"""From any PyTorch model to one ONNX file that gives the same logits."""

import copy
import os
import uuid
from pathlib import Path
from typing import Any

import torch

from cuecheck.core.errors import InputError, brief
from cuecheck.core.text import shareable
from cuecheck.core.version import __version__
from cuecheck.models.classifier import Classifier
from cuecheck.models.exported import (
    FORMAT_VERSION,
    METADATA_KEY,
    Metadata,
    OnnxNetwork,
    onnx_library,
)
from cuecheck.models.loading import load_model
from cuecheck.models.sources import silenced
from cuecheck.results.record import TrainingRecord
from cuecheck.workflows.audit import as_classifier

_OPSET = 18
_MOST_BYTES = 2**31 - 2**24  # a protobuf's limit, less room for the graph
_TOLERANCE = 1e-3  # in any logit, as a share of their range


@torch.inference_mode(False)
def export(
    model: Classifier | str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    overwrite: bool = False,
) -> float:
    """Write `model` to `file` as ONNX, with its preprocessing and class names.

    The graph takes any number of [N, 3, H, W] images in [0, 1], and gives logits. The file is put
    in place only if it loads back with the model's logits. Returns their largest difference.
    """
    path = check_target(file, overwrite)
    model = _exportable(as_classifier(model))
    partial = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.partial.onnx")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()  # a folder that cannot be written is found before the slow part
        partial.write_bytes(_converted(model).SerializeToString())
        difference = _difference(model, partial)
        partial.replace(check_target(path, overwrite))
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}. Make room, or name another file."
        ) from error
    finally:
        if partial.exists():
            partial.unlink()
    return difference


def check_target(file: str | os.PathLike[str], overwrite: bool) -> Path:
    """Refuse a bad file name or a missing library, before any model is loaded."""
    path = Path(file).expanduser()
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} is no name for an ONNX file. Give one such as model.onnx.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Name another file, or add --overwrite to replace it.")
    for name in ("onnx", "onnxscript", "onnxruntime"):
        onnx_library(name)
    return path


def _exportable(model: Classifier) -> Classifier:
    model.require_head()
    model.require_python("exported")
    if isinstance(model.module, OnnxNetwork):
        raise InputError(f"{model.source} is an ONNX file already. Use it as it is.")
    if model.spec.size is None:
        raise InputError(f"{model.source} does not state its input size. Give one with --size.")
    if 4 * sum(weight.numel() for weight in model.parameters()) > _MOST_BYTES:
        raise InputError(
            f"{model.source} has over 2 GB of weights, which one ONNX file cannot hold. "
            "Use torch.onnx.export, which writes them beside it."
        )
    model.behaviour()  # which settles its channels
    plain = model.variant(module=copy.deepcopy(model.module).cpu().float(), spec=model.spec).eval()
    plain.behaviour()  # what a first call finds out cannot be traced
    return plain


def _converted(model: Classifier) -> Any:
    try:
        with silenced("torch.onnx", "torch.export", "torch._export", "onnxscript", "onnx_ir"):
            program: Any = torch.onnx.export(
                model,
                (model.fixed_input(),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        raise InputError(
            f"{model.source} cannot be exported ({brief(error.__cause__ or error)}). ONNX needs "
            "a network of PyTorch operations that takes any batch size and never branches on "
            "the pixels."
        ) from error
    proto = program.model_proto
    _clear_traces(proto)
    proto.producer_name, proto.producer_version = "cuecheck", __version__
    record = Metadata(
        format_version=FORMAT_VERSION if model.spec.needs_version_2 else 1,
        preprocessing=model.spec,
        classes=model.vocabulary,
        training=model.remedied and _without_paths(model.remedied),
    )
    proto.metadata_props.add(key=METADATA_KEY, value=record.model_dump_json())
    return proto


def _clear_traces(message: Any) -> None:
    """Stack traces hold the paths of the user's files. Branches and loops have their own."""
    for field, value in message.ListFields():
        if field.name == "metadata_props":
            message.ClearField(field.name)
        elif field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _clear_traces(inner)


def _without_paths(training: TrainingRecord) -> TrainingRecord:
    settings = {
        name: shareable(value) if isinstance(value, str) else value
        for name, value in training.settings.items()
    }
    notes = [shareable(note) for note in training.notes]
    return training.model_copy(update={"settings": settings, "notes": notes})


def _difference(model: Classifier, file: Path) -> float:
    """The largest difference in logits, on other images and batch sizes than were traced."""
    traced = model.fixed_input()
    images = torch.cat([1 - traced, traced.flip(2, 3) ** 3, traced[:1].round()])
    try:
        with torch.no_grad():
            again, expected = load_model(file), model(images)
            found = torch.cat([again(part) for part in images.split([1, 3, 5])])
    except Exception as error:
        raise InputError(
            f"{model.source} was converted, but ONNX Runtime cannot run the result "
            f"({brief(error.__cause__ or error)}), so nothing was written."
        ) from error
    difference = float((found - expected).abs().max())
    if not difference <= _TOLERANCE * max(float(expected.max() - expected.min()), 1):
        raise InputError(
            f"As ONNX, {model.source} gives logits that differ by {difference:.3g}, so nothing "
            "was written. Look for steps that leave PyTorch, or depend on the batch size."
        )
    return difference
