"""FILE.onnx, run by ONNX Runtime on the CPU, and what `export` records in such a file."""

import importlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from cuecheck.core.errors import InputError, brief, choices, listing
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import InputSpec
from cuecheck.models.calling import class_scores
from cuecheck.models.kinds import Kind, digest_of, kind_of
from cuecheck.models.labels import Vocabulary
from cuecheck.models.outputs import candidates
from cuecheck.models.port import Outputs, Port, check_arguments, port_of
from cuecheck.models.sealed import Sealed
from cuecheck.models.sources import Arguments, Built
from cuecheck.results.record import TrainingRecord

FORMAT_VERSION = 2
METADATA_KEY = "cuecheck"

_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
_SILENT = 4  # ONNX Runtime would print each error as well as raise it


class Metadata(BaseModel):
    """The graph takes RGB from 0 to 1, and applies the mean, std and channels itself."""

    format_version: int
    preprocessing: InputSpec
    classes: Vocabulary | None
    training: TrainingRecord | None


def onnx_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f"ONNX files need the {name} library. Run: pip install onnx onnxscript onnxruntime"
        ) from error


class OnnxNetwork(Sealed):
    runner = "ONNX Runtime on the CPU"

    def __init__(
        self, path: Path, port: Port, outputs: list[str], inside: InputSpec | None
    ) -> None:
        super().__init__()
        self.path, self.port, self.outputs, self.inside = path, port, outputs, inside
        self.unsquashed = inside is not None  # `export` wrote logits
        self.sessions: dict[int, Any] = {}  # by process, since a fork copies none of its threads

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sessions": {}}

    def forward(self, images: Tensor) -> Outputs:
        pixels = images.detach().cpu()
        if self.inside:  # `Classifier` has normalised, as the graph will again
            mean, std = pixels.new_tensor([self.inside.mean, self.inside.std])[..., None, None]
            pixels = (pixels.flip(1) if self.inside.channels == "bgr" else pixels) * std + mean
        outputs = self.port.through(self._run, pixels)
        return {name: scores.to(images.device) for name, scores in outputs.items()}

    def _run(self, batch: Tensor) -> Outputs:
        if (session := self.sessions.get(os.getpid())) is None:
            session = self.sessions[os.getpid()] = _session(self.path)
        arrays = session.run(self.outputs, {session.get_inputs()[0].name: batch.numpy()})
        tensors = [torch.from_numpy(np.asarray(array)) for array in arrays]
        return {
            name: scores
            for name, tensor in zip(self.outputs, tensors, strict=True)
            for scores in candidates(tensor, len(batch))
        } or {"logits": class_scores(tensors, len(batch), str(self.path))}


def from_onnx(path: Path, arguments: Arguments) -> Built:
    check_arguments(path, arguments, ("layout", "output"))
    if (kind := kind_of(path)) not in (Kind.ONNX, Kind.UNKNOWN):
        raise kind.refusal(path, "ONNX")
    onnx, _ = onnx_library("onnx"), onnx_library("onnxruntime")
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
        beside = {
            path.parent / entry.value
            for tensor in graph.initializer
            for entry in tensor.external_data
            if entry.key == "location"
        }
        del graph
        for file in sorted(file for file in beside if not file.is_file()):
            raise InputError(
                f"{path} keeps its weights in {file}, which is missing. Copy that too."
            )
        session = _session(path)  # which refuses weights outside the model's folder
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as ONNX ({brief(error)}). Copy or export it again."
        ) from error
    metadata = _metadata(path, session)
    port = _port(path, session, arguments.get("layout"))
    outputs = _outputs(path, session, arguments.get("output"))
    inside = metadata.preprocessing if metadata else None
    network = OnnxNetwork(path.absolute(), port, outputs, inside)
    network.sessions[os.getpid()] = session
    network.digest = fingerprint([digest_of(file) for file in (path, *sorted(beside))], *outputs)
    built = Built(network, notes=port.notes(), port=port)
    if metadata:
        built.spec, built.vocabulary = metadata.preprocessing, metadata.classes
        built.training = metadata.training
    return built


def _session(path: Path) -> Any:
    runtime = onnx_library("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level = _SILENT
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise take the cores from the edits between two calls.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _port(path: Path, session: Any, layout: str | None) -> Port:
    inputs = session.get_inputs()
    if len(inputs) != 1:
        raise InputError(
            f"{path} has {len(inputs)} inputs ({listing(given.name for given in inputs)}). "
            "Export it with the images as its only input."
        )
    if inputs[0].type not in _TYPES:
        raise InputError(f"{path} takes {inputs[0].type}. Export it for float or uint8 pixels.")
    shape = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape]
    return port_of(path, shape or [None] * 4, _TYPES[inputs[0].type], layout)


def _outputs(path: Path, session: Any, named: str | None) -> list[str]:
    """The names of the outputs that may hold the classes' scores."""
    outputs = session.get_outputs()
    names: list[str] = [
        output.name
        for output in outputs
        if output.type in _TYPES and _TYPES[output.type].is_floating_point
    ]
    if not names:
        raise InputError(
            f"{path} gives no scores, only {listing(output.type for output in outputs)}. "
            "Export it with its logits or probabilities as a float tensor."
        )
    if named is not None and str(named) not in names:
        raise InputError(f"{path} has no scores called '{named}'. {choices(str(named), names)}")
    return [str(named)] if named is not None else ["logits"] if "logits" in names else names


def _metadata(path: Path, session: Any) -> Metadata | None:
    if (text := session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)) is None:
        return None
    try:
        content = json.loads(text)
        if (version := int(content["format_version"])) <= FORMAT_VERSION:
            return Metadata.model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} has a damaged record of its preprocessing and classes. Export it again."
        ) from error
    raise InputError(
        f"{path} has format version {version}, and this Cuecheck reads up to {FORMAT_VERSION}. "
        "Upgrade Cuecheck."
    )
