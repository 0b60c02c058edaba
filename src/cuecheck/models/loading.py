"""`load_model`, which turns a MODEL's name or path and its options into a `Classifier`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from cuecheck.core.errors import InputError
from cuecheck.core.files import printable
from cuecheck.core.spec import ColourLike, InputSpec, SizeLike
from cuecheck.models import saved, sources
from cuecheck.models.checkpoints import Checkpoint, read_checkpoint
from cuecheck.models.classifier import Classifier
from cuecheck.models.exported import ExportedNetwork, from_onnx, from_program
from cuecheck.models.huggingface import from_clip, from_transformers
from cuecheck.models.labels import Vocabulary, read_class_list, vocabulary_of
from cuecheck.models.model_files import FileType, file_type
from cuecheck.models.preprocessing import override_spec
from cuecheck.models.sources import Arguments, LoadedNetwork

_LIBRARIES = {**saved.BY_NAME, "hf": from_transformers, "clip": from_clip}


def load_model(
    model: str | os.PathLike[str],
    *,
    weights: str | os.PathLike[str] | None = None,
    classes: str | os.PathLike[str] | Sequence[str] | None = None,
    size: SizeLike | None = None,
    crop: float | None = None,
    resize: SizeLike | None = None,
    interpolation: str | None = None,
    channels: str | None = None,
    mean: ColourLike | None = None,
    std: ColourLike | None = None,
    arguments: Mapping[str, Any] | None = None,
    ema: bool = False,
    trust: bool = False,
    keep_order: bool = False,
) -> Classifier:
    """Load a model by its name, or from its files.

    The options from `size` to `std`, and `keep_order`, are those of `Classifier`. They override
    what the model carries.

    Args:
        model: `timm:NAME`, `torchvision:NAME`, `hf:NAME`, `clip:NAME`, `builtin:NAME`,
            `FILE.py:FUNCTION`, `FILE.onnx`, `FILE.pt2`, or a folder that `mitigate` saved.
        weights: A safetensors or `torch.save` file.
        classes: The class names in output order, or a file of them.
        arguments: Keywords for the model's constructor, as with `--model-arg`.
        ema: Takes the averaged weights of a checkpoint that has both.
        trust: Allows a file that can run code as it loads.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            "load_model takes a name. Wrap a module or function with cuecheck.Classifier."
        )
    source = printable(os.fspath(model))
    stated = size, mean, std, crop, resize, interpolation, channels
    override_spec(InputSpec(), *stated)  # fail before any download
    if isinstance(classes, str | os.PathLike):
        vocabulary: Vocabulary | None = read_class_list(Path(classes).expanduser())
    else:
        vocabulary = None if classes is None else vocabulary_of(classes, "classes")
    path, checkpoint = Path(model).expanduser(), None
    exported = path.suffix.lower() in (".onnx", ".pt2")
    if weights is not None and exported:
        raise InputError(f"{source} holds its own weights. Leave --weights out.")
    if arguments and path.is_dir():
        raise InputError(f"{source} is built as its model.json says. Leave --model-arg out.")
    if weights is not None:
        checkpoint = read_checkpoint(Path(weights).expanduser(), ema=ema, trust=trust)
    elif ema:
        raise InputError("--ema picks among the weights in a checkpoint. Add --weights FILE.")

    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # an untrained model is the same each time
            if path.is_dir():
                built = _from_folder(path, trust)
            elif path.suffix.lower() == ".onnx":
                built = from_onnx(path, arguments or {})
            elif exported:
                built = from_program(path, arguments or {}, trust)
            else:
                built = _build(str(model), checkpoint, arguments or {})
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise sources.loading_error(source, error) from error

    if isinstance(built.module, Classifier):
        classifier = built.module
        built.spec, built.vocabulary = classifier.spec, classifier.vocabulary
    else:
        classifier = Classifier(built.module)
        classifier.recipe = _absolute(str(model)), dict(arguments or {})
        classifier.untrained = checkpoint is None and str(model).startswith("builtin:")
        classifier.remedied, classifier.zero_shot = built.training, built.zero_shot
    if checkpoint:
        _load_checkpoint(checkpoint, built, classifier.module, source, vocabulary is not None)
    if arguments:
        built.notes.append(f"Built with {', '.join(f'{k}={v!r}' for k, v in arguments.items())}.")
    framed, normalised = (crop, resize) != (None, None), mean is not None or std is not None
    _require_preprocessing(built, source, framed, normalised)
    if built.spec and built.spec.crop < 1 and checkpoint and not framed:
        built.notes.append(
            "The crop is the library's. If training kept whole images, add --crop 1."
        )
    graph_input = built.module.graph_input if isinstance(built.module, ExportedNetwork) else None
    carried = built.spec or InputSpec(graph_input.size if graph_input else None)
    spec = override_spec(carried, *stated)
    if resize is not None and size is None and carried.size is None:
        height, width = spec.shape
        built.notes.append(f"No --size was given, so the central {height}x{width} is taken.")
    if graph_input:
        spec = graph_input.constrain(spec, source, channels is not None)
    whole_numbers = graph_input is not None and graph_input.dtype == torch.uint8
    if built.spec is None and not normalised and not whole_numbers:
        built.notes.append("No --mean or --std was given, so pixels go in as they are, 0 to 1.")
    classifier = classifier.variant(spec=spec).eval()
    if vocabulary:
        classifier = classifier.asked_about(vocabulary.names)
    classifier.vocabulary, classifier.headless = vocabulary or built.vocabulary, built.headless
    classifier.source, classifier.notes = source, tuple(built.notes)
    classifier.keep_order |= keep_order
    classifier.crop_is_stated |= framed
    classifier.channels_are_stated |= channels is not None
    classifier.files = tuple(
        Path(p).expanduser().resolve()
        for p in (model, weights)
        if p and Path(p).expanduser().exists()
    )
    return classifier


def _require_preprocessing(
    built: LoadedNetwork, source: str, framed: bool, normalised: bool
) -> None:
    """Stop if the model's own preprocessing is unknown or unmatched, and the user gave none."""
    if built.mismatch and not framed:
        raise InputError(
            f"{source} cannot be given its images as it expects: its own preprocessing "
            f"{built.mismatch}. State a framing yourself, with --size and --resize or --crop."
        )
    # A backbone's new head is fitted to whatever it is given.
    if built.lost_preprocessing and not (normalised or built.headless):
        raise InputError(
            f"{source} has no image processor, so its normalisation is not known. Save the "
            "processor there with save_pretrained, or give --mean and --std."
        )


def _load_checkpoint(
    checkpoint: Checkpoint,
    built: LoadedNetwork,
    module: nn.Module,
    source: str,
    names_given: bool,
) -> None:
    """Load the checkpoint's weights into `module`, and take its class names if it has any."""
    notes = [checkpoint.note]
    if not built.has_weights:
        built.headless = checkpoint.lacks_only_head(module)
        notes += checkpoint.load_into(module, source, headless=built.headless)
        if checkpoint.classes and not (names_given or built.headless):
            built.vocabulary = checkpoint.classes
            notes.append("The class names are the checkpoint's; --classes overrides them.")
    built.notes[:0] = map(printable, notes)


def _from_folder(folder: Path, trust: bool) -> LoadedNetwork:
    model = saved.load_saved(folder, trust, _build)
    made = [f"Trained by the remedy {model.remedied.remedy}."] if model.remedied else []
    return LoadedNetwork(model, notes=made)


def _absolute(model: str) -> str:
    """Make the path in FILE.py:FUNCTION absolute, and leave any other MODEL as it is."""
    file, _, function = model.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{function}" if file.endswith(".py") else model


def _build(model: str, checkpoint: Checkpoint | None, args: Arguments) -> LoadedNetwork:
    library, _, name = model.partition(":")
    if library in _LIBRARIES and name:
        with sources.weights_only():
            return _LIBRARIES[library](name, checkpoint, args)
    file, _, function = model.rpartition(":")
    if file.endswith(".py"):
        return sources.from_file(Path(file).expanduser(), function, checkpoint, args)
    if model.endswith(".py"):
        raise InputError(f"Name the function in {model} that builds the model: {model}:FUNCTION.")
    if (path := Path(model).expanduser()).is_file() and (
        kind := file_type(path)
    ) is not FileType.UNKNOWN:
        raise kind.error(path, "a MODEL")
    raise InputError(
        f"'{model}' does not name a model. Write timm:NAME, torchvision:NAME, hf:NAME_OR_FOLDER, "
        "clip:NAME, builtin:NAME, FILE.py:FUNCTION, FILE.onnx, FILE.pt2 or a saved model's folder, "
        "and pass a checkpoint with --weights."
    )
