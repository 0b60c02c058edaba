import pickle
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import cuecheck
from cuecheck.data import imageset
from cuecheck.engine.run import Run

import helpers

EXPECTED = {"coarse": "clear", "plain": "clear", "striped": "relies"}


@pytest.mark.parametrize(
    "settings",
    [
        {"search": "gradient"},
        {"search": "surrogate"},
        {"search": "single", "patch": 2},
        {"search": "hfss", "budget": "CF-2.10", "trials": 2},
        {"objective": "tpr"},
    ],
    ids=str,
)
def test_every_search_leads_to_the_right_verdicts(settings):
    audit = helpers.quick_audit(settings=settings, out="out")
    assert helpers.verdicts(audit) == EXPECTED
    details = audit.results["frequency"].details
    assert details["search"] == settings.get("search", "gradient")
    assert [row["stage"] for row in details["shortcut_classes"]] == [1, 2, 3, 4]
    assert ("Trial 2" in Path("out/report.html").read_text("utf-8")) == ("trials" in settings)


def test_a_model_without_gradients_gets_the_surrogate():
    model = helpers.stripe_model(helpers.Opaque())
    audit = helpers.quick_audit(model)
    assert helpers.verdicts(audit) == EXPECTED
    assert audit.plan.probes["frequency"].settings["search"] == "surrogate"
    assert audit.results["frequency"].cost.backward_images == 0
    with pytest.raises(cuecheck.InputError, match="gives no gradients"):
        helpers.quick_audit(model, settings={"search": "gradient"})


@pytest.mark.parametrize("search", ["gradient", "surrogate", "hfss"])
@pytest.mark.parametrize("shape", [(29, 47), (96, 72)])
def test_any_input_size(shape, search):
    data, settings = helpers.striped_images(40, shape), {"search": search, "budget": "3,3"}
    audit = helpers.quick_audit(helpers.stripe_model(size=shape), data, settings)
    assert helpers.verdicts(audit)["striped"] == "relies"
    cores = audit.arrays["frequency/masks.npz"]["cores"]
    assert cores.shape == (3, *shape)
    assert cores[2, shape[0] // 2 + 5, shape[1] // 2 + 9]


def test_reported_rates_follow_from_the_saved_masks_by_plain_numpy():
    data = helpers.striped_images(40)
    audit = helpers.quick_audit(data=data, out="out")
    saved, split = np.load("out/frequency/masks.npz"), np.load("out/frequency/split.npz")
    assert not set(split["search_ids"]) & set(split["held_out_ids"])
    batch = data.load(split["held_out_ids"], helpers.stripe_model().spec)
    spectra = np.fft.fftshift(np.fft.fft2(batch.images.numpy()), axes=(2, 3))
    tprs = []
    for label, name in enumerate(saved["class_names"]):
        estimates, own = audit.results["frequency"].classes[name].estimates, batch.labels == label
        for key, prefix in (("cores", "core_"), ("masks", "")):
            images = np.fft.ifft2(np.fft.ifftshift(spectra * saved[key][label], axes=(2, 3))).real
            hits = (helpers.StripeReader()(torch.tensor(images)).argmax(1) == label).double()
            assert estimates[f"{prefix}tpr"].value == pytest.approx(hits[own].mean().item())
            assert estimates[f"{prefix}fpr"].value == pytest.approx(hits[~own].mean().item())
        tprs.append(estimates["tpr"].value)
    counts = audit.results["frequency"].details["shortcut_classes"][-1]["counts"]
    assert counts == [sum(tpr > tenths / 10 for tpr in tprs) for tenths in range(1, 10)]
    assert saved["masks"].dtype == saved["cores"].dtype == bool
    assert saved["masks"].mean() == pytest.approx(0.13, abs=0.002)


def test_chosen_classes_are_set_against_all_others():
    result = helpers.quick_audit(settings={"classes": "Striped,0"}).results["frequency"]
    assert list(result.classes) == ["coarse", "striped"]
    assert result.level == pytest.approx(1 - 0.05 / 4)


def test_two_classes_from_one_logit():
    class Binary(helpers.StripeReader):
        def forward(self, images):
            return super().forward(images)[:, 2]

    data = helpers.striped_images(40)
    data = data.select(data.table["label"] > 0)
    data = data.with_table(data.table.with_columns(label=data.table["label"] - 1), ["no", "yes"])
    audit = helpers.quick_audit(cuecheck.Classifier(Binary()), data)
    assert helpers.verdicts(audit) == {"no": "clear", "yes": "relies"}


def test_imported_masks_are_measured_as_they_are():
    stripe = np.zeros((32, 32))
    stripe[[11, 21], [7, 25]] = 1
    Path("m.pkl").write_bytes(pickle.dumps({0: 0 * stripe, 1: 1 - stripe, 2: stripe.tolist()}))
    first = helpers.quick_audit(settings={"masks": "m.pkl"}, out="out").results["frequency"]
    assert first.classes["striped"].estimates["j"].value == 1
    assert first.details["empty_masks"] == ["coarse"]
    again = helpers.quick_audit(settings={"masks": "out/frequency/masks.npz"})
    assert again.results["frequency"].estimates == first.estimates


def with_few_plain(count):
    data = helpers.striped_images(40)
    plain = np.flatnonzero(data.table["label"] == helpers.CLASSES.index("plain"))
    return data.select(np.setdiff1d(np.arange(len(data)), plain[count:]))


@pytest.mark.parametrize(("count", "thorough"), [(3, True), (1, False)])
def test_a_small_class_is_inconclusive_and_the_others_are_tested(count, thorough):
    settings = {"thorough": thorough}
    audit = helpers.quick_audit(data=with_few_plain(count), settings=settings, out="out")
    assert helpers.verdicts(audit) == {**EXPECTED, "plain": "inconclusive"}
    plain = audit.results["frequency"].classes["plain"]
    assert (plain.images, plain.images_needed) == (count, 5 - count)
    said, page = helpers.command("report", "out").stdout, Path("out/report.html").read_text("utf-8")
    assert all(f"“plain” needs at least {5 - count} more images" in text for text in (said, page))
    assert "never recognise" not in page


def test_a_small_class_keeps_the_probe_from_clearing_unless_it_is_skipped():
    data = helpers.striped_images(40).select(range(83))
    audit = helpers.quick_audit(data=data)
    assert audit.results["frequency"].verdict == "inconclusive"
    skipped = helpers.quick_audit(data=data, settings={"skip_small_classes": True})
    assert helpers.verdicts(skipped) == {"coarse": "clear", "plain": "clear"}
    found = skipped.results["frequency"]
    assert (found.verdict, found.details["left_out"]) == ("clear", ["striped"])
    allowed = helpers.quick_audit(data=data, allow=["frequency"], out="out")
    assert set(helpers.verdicts(allowed).values()) == {"measured"}
    assert "This class was not tested." in Path("out/report.html").read_text("utf-8")


def test_a_class_of_one_patient_needs_an_image_of_another(striped_folder):
    files = sorted(striped_folder.glob("*/*.png"))
    lines = [f"{f},{f.parent.name},{'one' if f.parent.name == 'plain' else f}" for f in files]
    Path("m.csv").write_text("\n".join(["path,label,unit", *lines]))
    found = helpers.quick_audit(data="m.csv").results["frequency"].classes
    assert (found["plain"].verdict, found["plain"].images_needed) == ("inconclusive", 1)
    assert found["striped"].estimates["core_j"].value == 1


def test_with_no_class_to_test_the_probe_says_why():
    with pytest.raises(cuecheck.InputError, match=r"too few images to split \('plain: 3'\)"):
        helpers.quick_audit(data=with_few_plain(3), settings={"classes": ["plain"]})
    with pytest.raises(cuecheck.InputError, match="too few images to split"):
        helpers.quick_audit(data=helpers.striped_images(4))


def test_audits_with_a_small_class_can_be_compared():
    for out in ("a", "b"):
        helpers.quick_audit(data=with_few_plain(3), out=out)
    assert helpers.command("compare", "a", "b", "--out", "both").exit_code == 0
    assert "frequency pattern" in Path("both/report.html").read_text("utf-8")


def test_few_images_are_inconclusive_and_say_how_many_more():
    found = helpers.quick_audit(data=helpers.striped_images(8)).results["frequency"]
    assert found.classes["striped"].verdict == "inconclusive"
    assert found.classes["striped"].images_needed == 10


def test_a_patients_images_stay_on_one_side(striped_folder):
    files = sorted(striped_folder.glob("*/*.png"))
    lines = [f"{file},{file.parent.name},p{number // 4}" for number, file in enumerate(files)]
    Path("m.csv").write_text("\n".join(["path,label,unit", *lines]))
    audit = helpers.quick_audit(data="m.csv")
    clean, split = audit.arrays["tables/clean.npz"], audit.arrays["frequency/split.npz"]
    searched = np.isin(clean["id"], split["search_ids"])
    assert searched.sum() == 48
    assert not set(clean["unit"][searched]) & set(clean["unit"][~searched])
    assert audit.accuracy.low == pytest.approx(30 / (30 + 1.96**2), abs=1e-4)  # 30 of 30 patients


def test_a_small_set_is_decoded_once(striped_folder, monkeypatch):
    decoded, read = Counter(), imageset.FileImages._levels

    def counted(data, rows, row, spec):
        decoded.update([data.root / rows["path"][row]])
        return read(data, rows, row, spec)

    monkeypatch.setattr(imageset.FileImages, "_levels", counted)
    most = []
    for budget in ("3", "90"):
        decoded.clear()
        monkeypatch.setenv("CUECHECK_CACHE", f"cache-{budget}")
        helpers.quick_audit(data=striped_folder, settings={"search": "hfss", "budget": budget})
        most.append(max(decoded.values()))
    assert most[0] == most[1] == 1


@pytest.mark.parametrize("search", ["gradient", "hfss"])
def test_an_interrupted_audit_resumes_to_the_same_result(search, monkeypatch):
    settings, call, calls, stop_at = {"search": search, "budget": "CF-2.10"}, Run._call, [], None

    def counting(*arguments):
        calls.append(1)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return call(*arguments)

    monkeypatch.setattr(Run, "_call", counting)
    unbroken = helpers.quick_audit(settings=settings).results["frequency"]
    total, stop_at = len(calls), len(calls) * 2 // 3
    calls.clear()
    monkeypatch.setenv("CUECHECK_CACHE", "another")
    with pytest.raises(KeyboardInterrupt):
        helpers.quick_audit(settings=settings, out="out")
    resumed = helpers.quick_audit(settings=settings, out="out").results["frequency"]
    assert len(calls) - stop_at < 0.7 * total
    assert resumed.classes == unbroken.classes
    assert resumed.cost.forward_images == unbroken.cost.forward_images


def test_indices_keep_their_meaning_when_only_present_classes_count(striped_folder):
    for name in ("plain", "striped"):
        shutil.copytree(striped_folder / name, Path("two", name))
    masks = {output: np.arange(1024).reshape(32, 32) < 10 * (output + 1) for output in range(3)}
    Path("m.pkl").write_bytes(pickle.dumps(masks))
    settings = {"masks": "m.pkl", "classes": "2"}
    audit = helpers.quick_audit(data="two", settings=settings, only_present_classes=True)
    assert helpers.verdicts(audit) == {"striped": "relies"}
    assert audit.arrays["frequency/masks.npz"]["masks"].sum() == 30


def test_a_class_that_is_never_recognised_is_not_clear():
    class Deaf(helpers.StripeReader):
        def forward(self, images):
            return super().forward(images) - torch.tensor([1e3, 0, 0])

    with torch.inference_mode():
        audit = helpers.quick_audit(helpers.stripe_model(Deaf()))
    assert helpers.verdicts(audit)["coarse"] == "inconclusive"
    assert "never recognises 1 class" in audit._repr_html_()


def test_a_failure_does_not_replace_a_result(monkeypatch):
    helpers.quick_audit(out="out")
    monkeypatch.setattr(Run, "gradient", None)
    monkeypatch.setenv("CUECHECK_CACHE", "another")
    assert helpers.quick_audit(out="out").results["frequency"].status == "failed"
    assert cuecheck.load_audit("out").results["frequency"].status == "ok"
    helpers.quick_audit(out="out", overwrite=True)
    assert cuecheck.load_audit("out").results["frequency"].status == "failed"
    assert not Path("out/frequency/masks.npz").exists()


def test_a_model_that_fails_on_real_batches_gets_a_message():
    class Narrow(helpers.StripeReader):
        def forward(self, images):
            assert len(images) <= 8
            return super().forward(images)

    with pytest.raises(cuecheck.InputError, match="smaller batch_size="):
        helpers.quick_audit(helpers.stripe_model(Narrow()))
    assert (
        helpers.verdicts(helpers.quick_audit(helpers.stripe_model(Narrow()), batch_size=8))
        == EXPECTED
    )
