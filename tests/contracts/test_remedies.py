"""What must hold for every registered remedy."""

import copy
import dataclasses
import json

import numpy as np
import pytest
import safetensors.torch
import torch

import cuecheck
from cuecheck import plugins
from cuecheck.core.spec import InputSpec
from cuecheck.workflows import catalogue

import scenes

REMEDIES = plugins.plugins("remedy")


@pytest.fixture(scope="module", params=["all", "head"])
def mitigated(request, scene_folder, tmp_path_factory):
    torch.manual_seed(0)
    module, out = scenes.network(), tmp_path_factory.mktemp("fixes")
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    settings = {
        "train": {"steps": 4, "layers": request.param, "copies": 1, "batch_size": 16},
        "overlay.image": scene_folder / "stamp.png",
        "dfm-x.steps": 2,
        "edge-deformation.pipeline": False,  # another network, with tests of its own
        "auto.rounds": 1,
        "auto.also": ["colour"],  # four steps learn no shortcut for it to find
        "cutout.chance": 0.5,
        "ensemble.members": 2,
    }
    train, test = (cuecheck.load_images(scene_folder / f"{n}.csv") for n in ("train", "test"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUECHECK_CACHE", str(out / "cache"))
        model = cuecheck.Classifier(module, scenes.CLASSES, size=32)
        model.recipe = "builtin:small-cnn", {"width": 2, "num_classes": 2}
        comparison = cuecheck.mitigate(
            model,
            train,
            val=test.select(np.arange(0, 240, 6)),
            test=test.select(np.arange(1, 240, 6)),
            labelled=test.select(np.arange(2, 240, 24)) if request.param == "head" else None,
            remedies=["all"],
            probes=["groups"],
            settings=settings,
            out=out,
            quiet=True,
        )
    assert torch.equal(torch.get_rng_state(), state)
    assert module.training
    assert all(torch.equal(before[key], value) for key, value in module.state_dict().items())
    return comparison, out, before, test, request.param


@pytest.mark.parametrize("name", REMEDIES)
def test_a_remedy_describes_itself(name):
    entry = catalogue.catalogue()["remedies"][name]
    assert entry["description"]
    assert len(entry["settings"]) == len(dataclasses.fields(REMEDIES[name].build))
    assert all(setting["description"] for setting in entry["settings"])


def test_every_remedy_trains_on_the_budget_and_its_model_reloads(mitigated):
    comparison, out, before, test, layers = mitigated
    able = REMEDIES.keys() - ({"adversarial", "augmax", "mixstyle"} if layers == "head" else set())
    able -= {"object-pool", "object-teacher"}  # which need a helper model, and are tested with one
    assert {name: row.failure for name, row in comparison.rows.items()} == dict.fromkeys(able)
    images = test.select(np.arange(1, 240, 6)).load(range(40), InputSpec((32, 32))).images
    control = safetensors.torch.load_file(out / "models" / "erm" / "model.safetensors")
    for name, row in comparison.rows.items():
        assert [stage.steps for stage in row.training.stages if not stage.extra] == [4], name
        folder = out / "models" / name
        assert {file.name for file in folder.iterdir()} == {"model.json", "model.safetensors"}
        audited = cuecheck.load_audit(out / "audits" / name).arrays["tables/clean.npz"]
        chances = cuecheck.load_model(folder)(images).softmax(1).detach()
        np.testing.assert_allclose(chances.amax(1), audited["confidence"], atol=1e-4, err_msg=name)

        weights = safetensors.torch.load_file(folder / "model.safetensors")
        if name == "ensemble" and layers == "all":  # a wider network, with a test of its own
            continue
        frozen = torch.equal(weights["body.0.weight"], before["body.0.weight"])
        assert frozen == (layers == "head"), name
        if not json.loads((folder / "model.json").read_text())["head"]["routed"]:
            scenes.network().load_state_dict(weights)
            same = torch.equal(weights["head.weight"], control["head.weight"])
            assert not same or name == "erm", name


def test_the_record_says_who_was_told_what(mitigated):
    rows = mitigated[0].rows
    told = {name for name, row in rows.items() if row.training.group_labels} - {"auto"}
    assert told == {"group-dro", "domain-independent", "subg", "dfr"}
    assert rows["background-swap"].training.probe_edits == ["background"]
    assert rows["watermark-aug"].training.probe_edits == []
    extra = {name for name, row in rows.items() if any(s.extra for s in row.training.stages)}
    assert extra - {"auto"} == {
        *("jtt", "eiil", "dfr", "dfm-x", "edge-deformation", "ensemble"),
        *("frr", "adversarial-head", "distil", "daft", "frr-daft"),
    }
