"""FILE.pt2, as `torch.export.save` writes it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cuecheck.core.errors import InputError, brief
from cuecheck.models.calling import class_scores
from cuecheck.models.kinds import Kind, digest_of, kind_of
from cuecheck.models.outputs import candidates
from cuecheck.models.port import Outputs, Port, check_arguments, port_of
from cuecheck.models.sealed import Sealed
from cuecheck.models.sources import Arguments, Built, hushed


class Program(Sealed):
    """An exported module raises on `eval` and `train`, and its graph names its device."""

    runner = "the exported program, on its own device"

    def __init__(self, path: Path, program: Any, port: Port, home: torch.device) -> None:
        super().__init__()
        self.path, self.port, self.home = path, port, home
        self.inner = (program.module().requires_grad_(False),)
        self.keywords = list(program.example_inputs[1]) if program.example_inputs else []

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the file for itself."""
        return _trusted, (self.path, "nhwc" if self.port.channels_last else "nchw")

    def forward(self, images: Tensor) -> Outputs:
        outputs = self.port.through(self._run, images.to(self.home))
        return {name: scores.to(images.device) for name, scores in outputs.items()}

    def _run(self, batch: Tensor) -> Outputs:
        (module,) = self.inner
        output = module(**{self.keywords[0]: batch}) if self.keywords else module(batch)
        count = batch.shape[0]
        found = candidates(output, count) or [class_scores(output, count, str(self.path))]
        return {str(place): scores for place, scores in enumerate(found)}


def from_program(path: Path, arguments: Arguments, trust: bool) -> Built:
    check_arguments(path, arguments, ("layout",))
    if (kind := kind_of(path)) is not Kind.PROGRAM:
        raise kind.refusal(path, "an exported program")
    if not trust:
        raise InputError(
            f"{path} is an exported program, and loading one can run code. "
            "Add --trust if you know where it came from, or use ONNX."
        )
    try:
        with path.open("rb") as file, hushed("torch.export"):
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
    if any(map(_learns_statistics, program.graph.nodes)):
        raise InputError(
            f"{path} was exported in train mode, so an image's scores depend on its batch. "
            "Call model.eval(), and export it again."
        )
    (example,) = examples
    shape = [side if isinstance(side, int) else None for side in example.shape]
    batches = _bounds(program, example.shape[0]) if shape[:1] == [None] else (1, None)
    port = port_of(path, shape, example.dtype, arguments.get("layout"), batches)
    module = Program(path.absolute(), program, port, example.device)
    module.digest = digest_of(path)
    return Built(module, notes=port.notes(), port=port)


def _trusted(path: Path, layout: str) -> nn.Module:
    return from_program(path, {"layout": layout}, trust=True).module


def _learns_statistics(node: Any) -> bool:
    if "batch_norm" not in str(node.target) or not hasattr(node.target, "_schema"):
        return False
    names = [argument.name for argument in node.target._schema.arguments]
    values = dict(zip(names, node.args, strict=False)) | node.kwargs
    return bool(values.get("training")) and values.get("running_mean") is not None


def _bounds(program: Any, side: Any) -> tuple[int, int | None]:
    span = program.range_constraints[side.node.expr]
    # A lower bound of 2 is only how tracing works; a batch of one still runs.
    fewest = int(span.lower) if span.lower > 2 else 1
    return fewest, int(span.upper) if span.upper < 2**31 else None
