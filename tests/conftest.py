import functools
import gc
import os
import tarfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from cuecheck.data import imageset
from cuecheck.data.decoder import Decoder

import helpers
import places
import scenes

settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

os.environ["OMP_NUM_THREADS"] = "1"  # the workers already fill the cores
torch.set_num_threads(1)

# glibc would hand each large tensor's pages back, and fault them in again. Workers inherit these.
os.environ.setdefault("MALLOC_MMAP_MAX_", "0")
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**31))
os.environ.setdefault("MALLOC_TOP_PAD_", str(2**28))
gc.set_threshold(50_000)  # at Python's 700, each large import sweeps the heap many times


def pytest_configure(config):
    """Pin every test to the CPU, and every process that one starts, unless only tests/gpu runs.

    CUDA is hidden too: where autograd has seen a GPU, it refuses to work in a fork.
    """
    chosen = [(config.invocation_params.dir / word).resolve() for word in config.args]
    if not all(path.is_relative_to(helpers.TESTS / "gpu") for path in chosen):
        os.environ.update(CUECHECK_DEVICE="cpu", CUDA_VISIBLE_DEVICES="-1")


def pytest_collection_modifyitems(items):
    """The demo goes first, or one worker would still be at it long after the others are done."""
    items.sort(key=lambda item: item.path.name != "test_demo.py")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # an earlier test may have left more, and last digits depend on them
    monkeypatch.setenv("CUECHECK_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def no_bf16():
    """So that a large model gives the reference values on a CPU that has bf16 too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cuecheck.engine.bf16.in_hardware", lambda: False)
        yield


@pytest.fixture(autouse=True, scope="session")
def no_helper_download():
    """As on a machine without a network, so that no default audit fetches a helper model."""

    def refuse(name, file):
        raise ConnectionError(f"no network to fetch {name}")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cuecheck.probing.backbone.hf_hub_download", refuse)
        yield


@pytest.fixture(scope="session")
def unchanging(tmp_path_factory):
    """A folder for images that many tests read and none changes, so that each is decoded once."""
    folder, read, read_mask = tmp_path_factory.mktemp("images"), Decoder.read, imageset.read_mask
    kept, kept_mask = functools.cache(read), functools.cache(read_mask)

    def image(decoder, path, draft=False):
        plain = str(path).startswith(str(folder)) and not decoder.loader
        return (kept if plain else read)(decoder, path, draft)

    def mask(path, *how):
        return (kept_mask if str(path).startswith(str(folder)) else read_mask)(path, *how)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decoder, "read", image)
        patch.setattr(imageset, "read_mask", mask)
        yield folder


@pytest.fixture(scope="session")
def striped_folder(unchanging):
    return helpers.write_images(unchanging / "striped", helpers.striped_images(40))


@pytest.fixture(scope="session")
def scene_folder(unchanging):
    (unchanging / "scenes").mkdir()
    return scenes.write(unchanging / "scenes")


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Unpacks an archive of the reference data, or skips the test."""

    def unpack(name):
        archive = helpers.REFERENCE_DATA / f"{name}.tar.gz"
        if not archive.exists():
            pytest.skip("needs the reference data; see CUECHECK_DATA in docs/scorecard.md")
        folder = tmp_path_factory.getbasetemp() / "reference"
        if not (folder / name).exists():
            with tarfile.open(archive) as tar:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
                tar.extractall(folder)
        return folder / name

    return unpack


@pytest.fixture(scope="session")
def places_file(unchanging):
    return places.write(unchanging / "places")


@pytest.fixture
def colour_helper(monkeypatch):
    """Puts `places.ByColour` in the place of DINOv2, and leaves concepts unnamed."""
    monkeypatch.setattr("cuecheck.probing.backbone.load_network", lambda name: places.ByColour())
    monkeypatch.setattr("cuecheck.cues.concepts.naming.is_installed", lambda: False)
    monkeypatch.setattr(places.ByColour, "seen", 0)
