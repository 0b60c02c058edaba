import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from cuecheck import Classifier, InputError
from cuecheck.models.builtin import SmallCnn
from cuecheck.plugins import Need

import helpers

IMAGES = torch.rand(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))


class Returning(nn.Module):
    def __init__(self, shape_output):
        super().__init__()
        self.shape_output = shape_output

    def forward(self, images):
        return self.shape_output(images.mean((2, 3)) * 8 - 2)


def logits(shape_output):
    return Classifier(Returning(shape_output), size=32)(IMAGES)


def test_normalises_once_and_never_clamps():
    model = Classifier(Returning(lambda z: z), mean=(0.5, 0, 0), std=(0.25, 1, 2))
    assert model(torch.full((1, 3, 32, 32), 2.0)).tolist() == [[46, 14, 6]]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: (z, None),
        lambda z: {"features": z * 2, "logits": z},
        lambda z: SimpleNamespace(logits=z),
        lambda z: z[..., None, None],
    ],
)
def test_logits_are_found_in_any_wrapper(wrap):
    torch.testing.assert_close(logits(wrap), logits(lambda z: z))


def test_two_candidates_for_the_logits_are_refused():
    with pytest.raises(InputError, match="logits cannot be told"):
        logits(lambda z: (z, -z))


def test_softmax_is_undone():
    torch.testing.assert_close(logits(lambda z: z.softmax(1)), logits(lambda z: z).log_softmax(1))


@pytest.mark.parametrize(
    "wrap", [lambda z: z[:, 0], lambda z: z[:, :1], lambda z: z[:, 0].sigmoid()]
)
def test_one_logit_is_two_classes(wrap):
    chances = Classifier(Returning(wrap))(torch.full((1, 3, 32, 32), 0.5)).softmax(1)  # z = 2
    assert chances.tolist() == [pytest.approx([0.119, 0.881], abs=1e-3)]


def test_a_small_single_logit_is_not_taken_for_a_probability():
    torch.testing.assert_close(logits(lambda z: z[:, 0] / 8)[:, 1], logits(lambda z: z)[:, 0] / 8)


def test_an_audit_leaves_the_callers_module_as_it_was():
    module = SmallCnn(3).train()
    module.head.eval()
    before, modes = copy.deepcopy(module.state_dict()), [m.training for m in module.modules()]
    model = Classifier(module, size=32)
    torch.testing.assert_close(model(IMAGES), copy.deepcopy(module).eval()(IMAGES))
    helpers.quick_audit(model, settings={"steps": 2})
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert [m.training for m in module.modules()] == modes
    assert all(p.requires_grad and p.grad is None for p in module.parameters())


def test_gradients_are_offered_only_where_they_flow():
    with torch.no_grad():
        assert Need.GRADIENTS in helpers.stripe_model().offers
    assert Need.GRADIENTS not in helpers.stripe_model(helpers.Opaque()).offers


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": ["a", "b"]}, "3 outputs, but 2 class names"),
        ({"size": "big"}, "not a size"),
        ({"size": 16}, "at least 28"),
        ({"mean": "123,116,103"}, "0-255 scale"),
        ({"std": "58,57,57"}, "0-255 scale"),
        ({"class_names": {"a", "b", "c"}}, "in order"),
        ({"std": 0}, "above zero"),
        ({"std": "1,2"}, "one number or three"),
        ({"crop": 224}, "not a fraction"),
    ],
)
def test_bad_descriptions_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Classifier(SmallCnn(3), **{"size": 32, **options})(IMAGES)


def test_a_closing_squeeze_survives_a_batch_of_one():
    model = Classifier(Returning(lambda z: z.squeeze()), size=32)
    torch.testing.assert_close(model(IMAGES[:1]), model(IMAGES)[:1])


def test_a_model_that_stays_random_is_refused():
    with pytest.raises(InputError, match="other scores each time"):
        logits(lambda z: nn.functional.dropout(z, 0.5))


def test_a_tuple_that_comes_only_in_training_is_never_seen():
    class Auxiliary(SmallCnn):
        def forward(self, x):
            scores = super().forward(x)
            return (scores, -scores) if self.training else scores

    module = Auxiliary(3).train()
    torch.testing.assert_close(Classifier(module)(IMAGES), module.eval()(IMAGES))


def test_an_overflow_in_mixed_precision_suggests_fp32():
    def scores(z):  # finite on the pictures that the precision is chosen by
        return z / (z.abs() < 99 if torch.is_autocast_enabled("cpu") else 1)

    model, run = Classifier(Returning(scores), size=32), helpers.quiet_run(precision="bf16")
    with pytest.raises(ArithmeticError, match=r"NaN or infinite logits.*--precision fp32"):
        run.logits(model, IMAGES * 99)


def test_class_names_may_be_a_class_to_idx():
    assert Classifier(SmallCnn(3), {"b": 1, "a": 0, "c": 2}).class_names == ("a", "b", "c")


def test_a_clamp_shows_in_the_behaviour_that_keys_the_cache():
    module = SmallCnn(3)
    free, clamped = (
        Classifier(m, size=32) for m in (module, nn.Sequential(nn.Hardtanh(0, 1), module))
    )
    assert torch.equal(free(IMAGES), clamped(IMAGES))
    assert not torch.equal(free.behaviour(), clamped.behaviour())
