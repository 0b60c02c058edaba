"""ONNX files, exported programs and functions, each against the module that it came from."""

import functools
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import cuecheck
from cuecheck import Classifier, InputError, load_model
from cuecheck.engine.identity import weights_fingerprint
from cuecheck.models.builtin import SmallCnn
from cuecheck.plugins import Need

import helpers

IMAGES = torch.rand(7, 3, 32, 36, generator=torch.Generator().manual_seed(0))
WEIGHTS = np.array([[9, -4, 0], [-5, 8, 1], [0, -3, 7]], np.float32)
LOGITS = IMAGES[:, :, 1, 2] @ torch.from_numpy(WEIGHTS)


def as_in_another_process(model):
    return pickle.loads(pickle.dumps(model))


def write_onnx(shape=("n", 3, 32, 36), kind="FLOAT", outputs=("z",), weights=WEIGHTS, **saving):
    """Mixes the colours of one pixel. `z` are logits, `p` probabilities and `top` the class."""
    onnx = pytest.importorskip("onnx")
    make, types, last = onnx.helper, onnx.TensorProto, shape[-1] == 3
    constants = {"row": np.array(1), "column": np.array(2)}
    constants["w"] = weights / 255 if kind == "UINT8" else weights
    nodes = [
        make.make_node("Cast", ["x"], ["floats"], to=types.FLOAT),
        make.make_node("Gather", ["floats", "row"], ["line"], axis=1 if last else 2),
        make.make_node("Gather", ["line", "column"], ["pixel"], axis=1 if last else 2),
        make.make_node("MatMul", ["pixel", "w"], ["z"]),
        make.make_node("Softmax", ["z"], ["p"]),
        make.make_node("ArgMax", ["z"], ["top"], axis=1),
    ]
    graph = make.make_graph(
        nodes,
        "pixel",
        [make.make_tensor_value_info("x", getattr(types, kind), shape)],
        [
            make.make_tensor_value_info(name, types.INT64 if name == "top" else types.FLOAT, None)
            for name in outputs
        ],
        [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 18)], ir_version=9)
    onnx.save(model, "m.onnx", **saving)
    return "m.onnx"


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-5),
        ({"shape": (1, 3, 32, 36)}, 1e-5),
        ({"shape": (3, 32, 36, 3)}, 1e-5),
        ({"shape": (16, 3, 32, 36), "kind": "DOUBLE"}, 1e-5),
        ({"kind": "FLOAT16"}, 1e-2),
        ({"shape": ("n", 32, 36, 3), "kind": "UINT8"}, 5e-2),
        ({"outputs": ("top", "p")}, 1e-5),
        ({"outputs": ("p", "z"), "shape": (3, 3, 32, 36)}, 1e-5),
    ],
)
def test_onnx_of_any_batch_layout_and_type_gives_the_logits(options, tolerance):
    model = load_model(write_onnx(**options))
    assert (model.spec.size, model.offers) == ((32, 36), frozenset())
    found = model(IMAGES).log_softmax(1)
    torch.testing.assert_close(found, LOGITS.log_softmax(1), atol=tolerance, rtol=0)


def test_onnx_with_one_channel_is_given_grey():
    model = load_model(write_onnx(("n", 1, 32, 36), weights=WEIGHTS[:1]))
    luma = IMAGES[:, :, 1, 2] @ torch.tensor([[0.299], [0.587], [0.114]])
    torch.testing.assert_close(model(IMAGES), luma * torch.from_numpy(WEIGHTS[:1]))


def test_onnx_takes_a_stated_size_normalisation_and_output():
    file = write_onnx(("n", 3, "h", "w"), outputs=("p", "z"))
    model = load_model(file, size=40, mean=0.5, std=0.25, arguments={"output": "z"})
    expected = (IMAGES[:, :, 1, 2] * 4 - 2) @ torch.from_numpy(WEIGHTS)
    for one in (model, as_in_another_process(model)):
        torch.testing.assert_close(one(IMAGES), expected)


@pytest.mark.parametrize(
    ("written", "options", "message"),
    [
        ({"outputs": ("pixel", "z")}, {}, "'pixel', 'z'.*output.*NAME"),
        ({"outputs": ("top",)}, {}, "gives no scores"),
        ({"shape": ("n", 2, 32, 32), "weights": WEIGHTS[:2]}, {}, r"\[N, 2, 32, 32\].*or one"),
        ({"shape": ("n", 1, 32, 32), "weights": WEIGHTS[:1]}, {"channels": "bgr"}, "one grey"),
        ({"shape": ("n", 3, 16, 16)}, {}, "the least that can be audited is 28x28"),
        ({"kind": "INT32"}, {}, r"takes tensor\(int32\)"),
        ({"kind": "UINT8"}, {"mean": 0.5}, "Leave mean= and std= out"),
        ({}, {"size": 64}, "only images of 32x36"),
        ({}, {"weights": "w.pt"}, "Leave weights= out"),
        ({}, {"arguments": {"outptu": "z"}}, "Did you mean 'output'"),
    ],
)
def test_onnx_that_cannot_be_read_rightly_is_refused(written, options, message):
    with pytest.raises(InputError, match=rf"(?s)^m\.onnx.*{message}"):
        load_model(write_onnx(**written), **options)(IMAGES)


def test_onnx_weights_in_a_second_file_count_and_are_missed():
    found = []
    for weights in (WEIGHTS, -WEIGHTS):
        Path("m.data").unlink(missing_ok=True)
        beside = {"save_as_external_data": True, "location": "m.data", "size_threshold": 30}
        found.append(weights_fingerprint(load_model(write_onnx(weights=weights, **beside))))
    assert found[0] != found[1]
    Path("m.data").unlink()
    with pytest.raises(InputError, match=r"weights in m\.data, which is missing"):
        load_model("m.onnx")


def test_a_cut_onnx_file_and_a_missing_library_each_get_one_message(monkeypatch):
    file = Path(write_onnx())
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"^m\.onnx cannot be read as ONNX.*export it again"):
        load_model(file)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match="pip install onnx onnxscript onnxruntime"):
        load_model(file)


def test_onnx_is_audited_without_gradients_and_never_trained(striped_folder):
    file = write_onnx((4, 3, 32, 32))
    audit = cuecheck.audit(file, striped_folder, probes="colour", quiet=True, device="cpu")
    assert audit.results["colour"].status == "ok"
    assert audit.environment.inference == "plain, by ONNX Runtime on the CPU"
    with pytest.raises(InputError, match=r"attacks needs gradients, which m\.onnx does not give"):
        cuecheck.audit(file, striped_folder, probes="attacks", quiet=True)
    with pytest.raises(InputError, match=r"m\.onnx can be audited, but not trained"):
        cuecheck.mitigate(file, striped_folder, test=helpers.striped_images(4, seed=1), quiet=True)


def small_network():
    layers = nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 3)
    return nn.Sequential(*layers)


def write_program(module, **options):
    torch.export.save(torch.export.export(module, (IMAGES[:3].clone(),), **options), "m.pt2")
    return "m.pt2"


@pytest.mark.parametrize("most", [None, 4])
def test_a_program_gives_the_modules_logits_and_gradients(most):
    module = small_network().eval()
    free = most and ({0: torch.export.Dim("batch", max=most)},)
    model = load_model(write_program(module, dynamic_shapes=free), trust=True).train().eval()
    run, images = helpers.quiet_run(), IMAGES.clone().requires_grad_()
    torch.testing.assert_close(run.logits(model, IMAGES), module(IMAGES))
    torch.testing.assert_close(as_in_another_process(model)(IMAGES[:1]), module(IMAGES[:1]))
    (slope,) = torch.autograd.grad(module(images)[:, 1].sum(), images)
    torch.testing.assert_close(run.gradient(model, IMAGES, lambda z, _: z[:, 1])[1], slope)


def test_a_program_is_not_opened_without_trust_nor_used_in_train_mode(monkeypatch):
    file, opened, load = write_program(small_network()), [], torch.export.load
    monkeypatch.setattr(torch.export, "load", lambda given: opened.append(given) or load(given))
    with pytest.raises(InputError, match=r"m\.pt2 .*can run code\. Add trust=True"):
        load_model(file)
    assert not opened
    with pytest.raises(InputError, match=r"exported in train mode.*model\.eval\(\)"):
        load_model(file, trust=True)
    Path(file).write_bytes(Path(file).read_bytes()[:999])
    with pytest.raises(InputError, match="cut short or damaged"):
        load_model(file, trust=True)


def predict(network, images):
    return network(images)


@pytest.mark.parametrize(
    ("wrap", "gradients"),
    [
        (lambda net: lambda images: net(images), True),
        (lambda net: net.forward, True),
        (lambda net: functools.partial(predict, net), True),
        (lambda net: lambda images: net(images).softmax(1).numpy(), False),
        (lambda net: lambda images: {"logits": net(images).tolist()}, False),
    ],
)
def test_a_function_is_a_model_and_its_network_is_run_in_eval_mode(wrap, gradients):
    network = SmallCnn(3).train()
    model = Classifier(wrap(network), size=(32, 36))
    found = helpers.quiet_run().logits(model, IMAGES)
    assert (network.training, int(network.body[1].num_batches_tracked)) == (True, 0)
    torch.testing.assert_close(found.softmax(1), network.eval()(IMAGES).softmax(1))
    assert (Need.GRADIENTS in model.offers) == gradients


def test_a_function_that_mixes_a_batch_is_refused():
    with pytest.raises(InputError, match="differently in another batch"):
        Classifier(lambda images: images[:, :, 0, 0] - images[:, :, 0, 0].mean(0))(IMAGES)


def test_a_changed_function_never_gets_the_old_ones_results():
    data, reader = helpers.striped_images(4), helpers.StripeReader()

    def model(lift):  # only on grey images, which the fixed input has none of
        def scores(images):
            grey = (images[:, 0] == images[:, 1]).flatten(1).all(1)
            return reader(images) + lift * grey[:, None] * torch.eye(3)[0]

        return Classifier(scores, helpers.CLASSES, size=32)

    run = helpers.quiet_run(cache=True)
    assert len(set(run.predict(model(0), data)["prediction"])) == 3
    assert set(run.predict(model(999), data)["prediction"]) == {0}
