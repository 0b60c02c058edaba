"""Exported models: ONNX files, run by ONNX Runtime, and `.pt2` files from `torch.export`."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from cuecheck.core.errors import InputError, brief, choices, listing
from cuecheck.core.hashing import fingerprint
from cuecheck.core.spec import SMALLEST_SIDE, InputSpec
from cuecheck.models.labels import Vocabulary
from cuecheck.models.model_files import FileType, file_digest, file_type
from cuecheck.models.outputs import InferenceOnly, class_scores, score_candidates
from cuecheck.models.sources import Arguments, LoadedNetwork, import_library, silenced
from cuecheck.results.record import TrainingRecord

Outputs = dict[str, Tensor]  # each [N, outputs]

FORMAT_VERSION = 2
METADATA_KEY = "cuecheck"

_LAYOUTS = ("nchw", "nhwc")
_TYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
_SILENT = 4  # ONNX Runtime would print each error as well as raise it


@dataclass(frozen=True)
class GraphInput:
    """The input of an exported graph, whose batch size, image size and type may be fixed."""

    fewest: int  # images in a batch
    most: int | None
    size: tuple[int, int] | None
    channels_last: bool
    dtype: torch.dtype
    grey: bool = False

    def run(self, graph: Callable[[Tensor], Outputs], images: Tensor) -> Outputs:
        """Run `graph` on any number of [N, C, H, W] images, in batches that it accepts."""
        if self.dtype == torch.uint8:
            images = (images * 255).round().clamp(0, 255)
        if self.channels_last:
            images = images.permute(0, 2, 3, 1)
        images = images.to(self.dtype).contiguous()
        if self.most is None and self.fewest == 1:
            return graph(images)
        scores = []
        for part in images.split(self.most or len(images)):
            padding = part[-1:].expand(max(self.fewest - len(part), 0), -1, -1, -1)
            scores.append(graph(torch.cat([part, padding])))
        return {name: torch.cat([one[name] for one in scores])[: len(images)] for name in scores[0]}

    def constrain(self, spec: InputSpec, source: str, channels_are_stated: bool) -> InputSpec:
        """Give `spec` the graph's size and channels, and refuse options that contradict them."""
        if self.grey and channels_are_stated and spec.channels != "grey":
            raise InputError(f"{source} takes one grey channel. Leave --channels out.")
        if self.size and spec.size not in (None, self.size):
            raise InputError(
                f"{source} takes only images of {self.size[0]}x{self.size[1]}. Leave --size out."
            )
        if self.dtype == torch.uint8 and (spec.mean, spec.std) != ((0, 0, 0), (1, 1, 1)):
            raise InputError(
                f"{source} takes whole numbers from 0 to 255, and normalises them itself. "
                "Leave --mean and --std out."
            )
        channels = "grey" if self.grey else spec.channels
        return replace(spec, size=self.size or spec.size, channels=channels)

    def notes(self) -> list[str]:
        notes = []
        if self.most == self.fewest:
            notes.append(f"Its batch size is fixed at {self.most}, so batches are cut and padded.")
        if self.dtype == torch.uint8:
            notes.append("It takes whole numbers, so pixels are rounded and clamped to 0-255.")
        elif self.channels_last:
            notes.append(
                "It takes channels last. If it wants pixels from 0 to 255, as many Keras models "
                "do, add --std 0.00392157."
            )
        return notes


def _describe_input(
    path: Path,
    shape: Sequence[int | None],
    dtype: torch.dtype,
    layout: str | None,
    batches: tuple[int, int | None] = (1, None),
) -> GraphInput:
    """Describe an input. `shape` has None for a free axis, and `batches` bounds a free batch."""
    if layout is not None and (layout := str(layout).lower()) not in _LAYOUTS:
        raise InputError(f"There is no layout '{layout}'. {choices(layout, _LAYOUTS)}")
    last = len(shape) == 4 and (
        layout == "nhwc" if layout else shape[1] not in (1, 3) and shape[3] in (1, 3)
    )
    if len(shape) != 4 or (planes := shape[3 if last else 1]) not in (1, 3, None):
        shown = ", ".join("N" if side is None else str(side) for side in shape)
        raise InputError(
            f"{path} takes [{shown}], which is not a batch of images. Export it for "
            "[N, C, H, W] or [N, H, W, C], with three channels or one."
        )
    height, width = shape[1:3] if last else shape[2:]
    if min(height or SMALLEST_SIDE, width or SMALLEST_SIDE) < SMALLEST_SIDE:
        raise InputError(
            f"{path} takes images of {height}x{width}, and the least that can be audited is "
            f"{SMALLEST_SIDE}x{SMALLEST_SIDE}. Export it for larger ones."
        )
    fewest, most = (shape[0], shape[0]) if shape[0] else batches
    size = (height, width) if height and width else None
    return GraphInput(fewest, most, size, last, dtype, grey=planes == 1)


def _check_arguments(source: object, arguments: Arguments, known: Sequence[str]) -> None:
    for name in arguments.keys() - known:
        raise InputError(f"{source} takes no --model-arg '{name}'. {choices(name, known)}")


class Metadata(BaseModel):
    """What `export` records. Its graph takes RGB from 0 to 1, and normalises it itself."""

    format_version: int
    preprocessing: InputSpec
    classes: Vocabulary | None
    training: TrainingRecord | None


def onnx_library(name: str) -> Any:
    return import_library(name, "ONNX files need", "onnx onnxscript onnxruntime")


class ExportedNetwork(InferenceOnly):
    """A graph in a file, which takes its images as `graph_input` says."""

    def __init__(self, path: Path, graph_input: GraphInput) -> None:
        super().__init__()
        self.path, self.graph_input = path, graph_input

    def forward(self, images: Tensor) -> Outputs:
        outputs = self.graph_input.run(self._run, images.to(self.input_device))
        return {name: scores.to(images.device) for name, scores in outputs.items()}

    def _run(self, batch: Tensor) -> Outputs:
        raise NotImplementedError


class OnnxNetwork(ExportedNetwork):
    runner = "ONNX Runtime on the CPU"

    def __init__(
        self, path: Path, graph_input: GraphInput, outputs: list[str], inside: InputSpec | None
    ) -> None:
        super().__init__(path, graph_input)
        self.outputs, self.inside = outputs, inside
        self.raw_outputs = inside is not None  # `export` wrote logits
        self.sessions: dict[int, Any] = {}  # by process, since a fork copies none of its threads

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "sessions": {}}

    def forward(self, images: Tensor) -> Outputs:
        pixels = images.detach()
        if self.inside:  # `Classifier` has normalised, as the graph will again
            mean, std = pixels.new_tensor([self.inside.mean, self.inside.std])[..., None, None]
            pixels = (pixels.flip(1) if self.inside.channels == "bgr" else pixels) * std + mean
        return super().forward(pixels)

    def _run(self, batch: Tensor) -> Outputs:
        if (session := self.sessions.get(os.getpid())) is None:
            session = self.sessions[os.getpid()] = _session(self.path)
        arrays = session.run(self.outputs, {session.get_inputs()[0].name: batch.numpy()})
        tensors = [torch.from_numpy(np.asarray(array)) for array in arrays]
        return {
            name: scores
            for name, tensor in zip(self.outputs, tensors, strict=True)
            for scores in score_candidates(tensor, len(batch))
        } or {"logits": class_scores(tensors, len(batch), str(self.path))}


def from_onnx(path: Path, arguments: Arguments) -> LoadedNetwork:
    _check_arguments(path, arguments, ("layout", "output"))
    if (kind := file_type(path)) not in (FileType.ONNX, FileType.UNKNOWN):
        raise kind.error(path, "ONNX")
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
    graph_input = _onnx_input(path, session, arguments.get("layout"))
    outputs = _outputs(path, session, arguments.get("output"))
    inside = metadata.preprocessing if metadata else None
    network = OnnxNetwork(path.absolute(), graph_input, outputs, inside)
    network.sessions[os.getpid()] = session
    network.digest = fingerprint([file_digest(file) for file in (path, *sorted(beside))], *outputs)
    built = LoadedNetwork(network, notes=graph_input.notes())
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


def _onnx_input(path: Path, session: Any, layout: str | None) -> GraphInput:
    inputs = session.get_inputs()
    if len(inputs) != 1:
        raise InputError(
            f"{path} has {len(inputs)} inputs ({listing(given.name for given in inputs)}). "
            "Export it with the images as its only input."
        )
    if inputs[0].type not in _TYPES:
        raise InputError(f"{path} takes {inputs[0].type}. Export it for float or uint8 pixels.")
    shape = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape]
    return _describe_input(path, shape or [None] * 4, _TYPES[inputs[0].type], layout)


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


class ExportedProgram(ExportedNetwork):
    """A program from `torch.export`. It raises on `eval` and `train`, and cannot change device."""

    runner = "the exported program, on its own device"

    def __init__(
        self, path: Path, program: Any, graph_input: GraphInput, input_device: torch.device
    ) -> None:
        super().__init__(path, graph_input)
        self.input_device, self.inner = input_device, (program.module().requires_grad_(False),)
        self.keywords = list(program.example_inputs[1]) if program.example_inputs else []

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the file for itself."""
        return _reload_program, (self.path, "nhwc" if self.graph_input.channels_last else "nchw")

    def _run(self, batch: Tensor) -> Outputs:
        (module,) = self.inner
        output = module(**{self.keywords[0]: batch}) if self.keywords else module(batch)
        count = batch.shape[0]
        found = score_candidates(output, count) or [class_scores(output, count, str(self.path))]
        return {str(place): scores for place, scores in enumerate(found)}


def from_program(path: Path, arguments: Arguments, trust: bool) -> LoadedNetwork:
    _check_arguments(path, arguments, ("layout",))
    if (kind := file_type(path)) is not FileType.PROGRAM:
        raise kind.error(path, "an exported program")
    if not trust:
        raise InputError(
            f"{path} is an exported program, and loading one can run code. "
            "Add --trust if you know where it came from, or use ONNX."
        )
    try:
        with path.open("rb") as file, silenced("torch.export"):
            program = torch.export.load(file)
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as an exported program ({brief(error)}). "
            f"Export it again, with torch {torch.__version__}."
        ) from error
    given = program.graph_signature.user_inputs
    examples = [node.meta["val"] for node in program.graph.nodes if node.name in given]
    if len(given) != 1 or len(examples) != 1:
        raise InputError(
            f"{path} has {len(given)} inputs. Export it with the images as its only input."
        )
    if any(map(_is_training_batch_norm, program.graph.nodes)):
        raise InputError(
            f"{path} was exported in train mode, so an image's scores depend on its batch. "
            "Call model.eval(), and export it again."
        )
    (example,) = examples
    shape = [side if isinstance(side, int) else None for side in example.shape]
    batches = _batch_bounds(program, example.shape[0]) if shape[:1] == [None] else (1, None)
    graph_input = _describe_input(path, shape, example.dtype, arguments.get("layout"), batches)
    module = ExportedProgram(path.absolute(), program, graph_input, example.device)
    module.digest = file_digest(path)
    return LoadedNetwork(module, notes=graph_input.notes())


def _reload_program(path: Path, layout: str) -> nn.Module:
    return from_program(path, {"layout": layout}, trust=True).module


def _is_training_batch_norm(node: Any) -> bool:
    if "batch_norm" not in str(node.target) or not hasattr(node.target, "_schema"):
        return False
    names = [argument.name for argument in node.target._schema.arguments]
    values = dict(zip(names, node.args, strict=False)) | node.kwargs
    return bool(values.get("training")) and values.get("running_mean") is not None


def _batch_bounds(program: Any, side: Any) -> tuple[int, int | None]:
    span = program.range_constraints[side.node.expr]
    # A lower bound of 2 is only how tracing works; a batch of one still runs.
    fewest = int(span.lower) if span.lower > 2 else 1
    return fewest, int(span.upper) if span.upper < 2**31 else None
