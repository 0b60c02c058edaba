"""What must hold for every registered probe, and for every intervention."""

import dataclasses

import numpy as np
import pytest
import torch

import cuecheck
from cuecheck.core.spec import InputSpec
from cuecheck.core.table import Table
from cuecheck.interventions.spectrum import AddGratings, KeepFrequencies
from cuecheck.workflows import discovery

import helpers

PROBES = discovery.plugins("probe")
INTERVENTIONS = [AddGratings(((3, 4), (-7, 2)), 0.1), KeepFrequencies(np.eye(32, dtype=bool))]


def audit(name, data, **options):
    return cuecheck.audit(helpers.stripe_model(), data, probes=[name], quiet=True, **options)


@pytest.mark.parametrize("name", PROBES)
def test_a_probe_describes_itself(name):
    assert PROBES[name].build.__dataclass_params__.frozen
    entry = discovery.catalogue()["probes"][name]
    assert entry["description"]
    assert len(entry["settings"]) == len(dataclasses.fields(PROBES[name].build))
    assert all(setting["description"] for setting in entry["settings"])


@pytest.mark.parametrize("name", PROBES)
def test_a_probe_repeats_itself_and_touches_nothing(name, monkeypatch):
    data, state = helpers.striped_images(10), torch.get_rng_state()
    before = data.load(range(30), InputSpec((32, 32))).images.clone()
    first = audit(name, data).results[name]
    monkeypatch.setenv("CUECHECK_CACHE", "another")
    second = audit(name, data).results[name]
    assert first.status == "ok"
    assert (first.estimates, first.classes) == (second.estimates, second.classes)
    assert torch.equal(data.load(range(30), InputSpec((32, 32))).images, before)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", PROBES)
def test_estimates_can_be_computed_again_from_the_saved_files(name):
    made = audit(name, helpers.striped_images(10), out="out")
    opened = cuecheck.load_audit("out")
    assert opened == made
    result = opened.results[name]
    table = Table(opened.arrays[result.table])
    assert {key: m.estimate(table) for key, m in result.measures.items()} == result.estimates


@pytest.mark.parametrize("edit", INTERVENTIONS, ids=lambda edit: type(edit).__name__)
def test_batching_and_order_do_not_change_an_edit(edit):
    model, data = helpers.stripe_model(), helpers.striped_images(5)
    backwards = data.select(np.arange(15)[::-1])
    whole = helpers.quiet_run().predict(model, data, edit)["score"]
    pieces = helpers.quiet_run(batch_size=2).predict(model, backwards, edit)["score"]
    np.testing.assert_allclose(pieces[::-1], whole, atol=1e-5)
    assert not np.allclose(whole, helpers.quiet_run().predict(model, data)["score"])
