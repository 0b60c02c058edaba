"""`concepts` on models that read a known place or companion, and on a twin that reads neither."""

import csv
import functools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torch.nn import functional

import cuecheck
from cuecheck import plugins
from cuecheck.cues.concepts import naming
from cuecheck.cues.concepts.discovery import Concept
from cuecheck.plugins import spelled

import helpers
import places

pytestmark = pytest.mark.usefixtures("colour_helper")
WATER = f"{Path(places.__file__).resolve()}:Reader", "--model-arg", "water=1", "--size", "84"
FOLLOWED = ["border", "concepts"]


def audit(data, model=None, probes=("concepts",), **options):
    model = model or places.reader(water=1, ball=6)
    return cuecheck.audit(model, data, probes=probes, quiet=True, **options)


def concepts(found):
    return {one["class_name"]: one for one in found.results["concepts"].details["concepts"]}


def leave_out(monkeypatch, *probes):
    """Takes slow probes that play no part in a test out of the default audit."""
    for name in plugins.plugins("probe").keys() & probes:
        monkeypatch.delitem(plugins.REGISTRY, name)


@functools.cache
def allowing_water(places_file):
    return f"concepts:{concepts(audit(places_file))['a']['id']}"


@pytest.mark.parametrize(
    ("weights", "flagged"), [({"water": 1}, {"a"}), ({"ball": 6}, {"b"}), ({}, set())]
)
def test_it_flags_what_the_model_reads_and_never_the_object(places_file, weights, flagged):
    found = audit(places_file, places.reader(**weights))
    assert {name: one["role"] for name, one in concepts(found).items()} == {
        "a": "place",
        "b": "companion",
    }
    assert concepts(found)["a"]["frequency"] == {"a": 0.94}
    assert concepts(found)["b"]["frequency"] == {"b": 0.94}
    assert {s.class_name for s in found.shortcuts if s.verdict == "relies"} == flagged
    assert {s.class_name for s in found.shortcuts} == {"a", "b"}  # the others are offered
    for name in {"a", "b"} - flagged:
        assert concepts(found)[name]["estimates"]["excess"]["value"] == 0
    spent = found.results["concepts"].cost.forward_images + sum(s.edited for s in found.shortcuts)
    assert spent <= 4 * found.images.used


def test_the_helper_sees_each_image_once_and_ids_outlast_model_and_seed(places_file):
    first = audit(places_file)
    assert places.ByColour.seen == 150
    second = audit(places_file, places.reader(size=48, water=1), seed=3)
    assert places.ByColour.seen == 150
    assert {c["id"] for c in concepts(first).values()} == {
        c["id"] for c in concepts(second).values()
    }


def test_the_images_that_have_it_are_listed_and_exported_for_other_probes(places_file):
    found = audit(places_file, out="out")
    water, ball = (concepts(found)[name]["id"] for name in "ab")
    with (places_file.parent / "truth.txt").open() as file:
        truth = {row["path"]: row for row in csv.DictReader(file)}
    with Path("out/concepts/audited.csv").open() as file:
        rows = {Path(row["path"]).name: row for row in csv.DictReader(file)}
    wanted = {"TrueFalse": water, "FalseTrue": ball, "FalseFalse": "none"}
    assert {p: r["concept"] for p, r in rows.items()} == {
        p: wanted[r["place"] + r["ball"]] for p, r in truth.items()
    }
    mask = np.asarray(Image.open(Path("out/concepts", rows["b0.png"][f"mask_{ball}"])))
    drawn = (np.abs(np.int64(Image.open(places_file.parent / "b0.png")) - places.BALL) < 9).all(2)
    assert (mask & drawn).sum() / (mask | drawn).sum() > 0.7
    assert found.to_pandas().filter(like=water).iloc[:, 0].sum() == 47

    again = audit("out/concepts/audited.csv", probes=["region", "groups"]).results
    assert water in again["region"].over_tolerance()
    assert again["groups"].details["attributes"] == ["concept"]
    page = Path("out/report.html").read_text("utf-8")
    assert f"--allow concepts:{water}" in page
    assert page.count('faded outside the concept">') == 12
    assert helpers.command("report", "out", "--no-images").exit_code == 0
    assert not Path("out/concepts").exists()


def test_by_default_it_names_what_border_flags_and_an_allowed_one_passes_the_gate(
    places_file, monkeypatch
):
    leave_out(monkeypatch, "artefacts")
    words = "audit", *WATER, places_file, "--json", "--overwrite", "--allow", "colour"
    words += "--set", "concepts.names=false"  # which does not make it search every class
    words += "--set", "frequency.steps=1", "--set", "frequency.other_images=10", "--fail-on"
    done = helpers.command(*words, "shortcut")
    record = json.loads(done.stdout)
    first = record["shortcuts"][0]
    assert (done.exit_code, first["probe"], first["class"]) == (1, "concepts", "a")
    assert "border" in first["symptoms"]
    assert record["results"]["concepts"]["details"]["searched"] == ["a"]
    assert "more if concepts has a finding" in " ".join(done.stderr.split())

    done = helpers.command(*words, "shortcut", "--allow", f"concepts:{first['kind']}")
    record = json.loads(done.stdout)
    assert done.exit_code == 0, record["shortcuts"]
    assert record["results"]["border"]["verdict"] == "measured"


def test_allowing_one_concept_leaves_the_other_flagged_in_other_images_too(places_file):
    fewer = cuecheck.load_images(places_file).select(np.arange(150) % 6 > 0)
    found = audit(fewer, allow=[allowing_water(places_file)])
    assert [(s.class_name, s.verdict) for s in found.shortcuts] == [("b", "relies")]
    assert concepts(found)["a"]["verdict"] == "measured"


class ReadsCyan(places.Reader):
    """It also takes any cyan for the class `target`."""

    def __init__(self, target, classes=3, **weights):
        super().__init__(**weights)
        self.raised, self.classes = 1500 * torch.eye(3)[target], classes

    def forward(self, images):
        cyan = (images - torch.tensor([0, 1.0, 1])[:, None, None]).norm(dim=1) < 0.2
        logits = super().forward(images) + cyan.float().mean((1, 2))[:, None] * self.raised
        return logits[:, : self.classes]


def painted(places_file, name, paint, classes="abc"):
    for file in places_file.parent.glob(f"[{classes}]*.png"):
        image = Image.open(file)
        if file.name[0] == name:
            paint(ImageDraw.Draw(image))
        Path("painted", file.name[0]).mkdir(parents=True, exist_ok=True)
        image.save(Path("painted", file.name[0], file.name))
    return "painted"


def test_allowing_a_place_excuses_no_mark_that_lies_in_it(places_file):
    stamp = Image.new("RGBA", (12, 12))
    ImageDraw.Draw(stamp).line((0, 0, 11, 11, 0, 11, 11, 0), "cyan", 2)
    stamp.save("stamp.png")
    data = painted(places_file, "a", lambda pen: pen.bitmap((3, 3), stamp.getchannel("A"), "cyan"))
    model = cuecheck.Classifier(ReadsCyan(0), places.CLASSES, size=places.SIDE)
    options = {"settings": {"overlay": {"image": "stamp.png", "scale": 12 / places.SIDE}}}
    options["allow"] = [f"concepts:{concepts(audit(data, model))['a']['id']}"]
    found = audit(data, model, ["overlay", *FOLLOWED], **options)
    assert (found.verdict, found.shortcuts[0].probe) == ("relies", "overlay")


def test_of_two_classes_an_ignored_place_is_not_blamed_for_the_others_frame(places_file):
    data = painted(places_file, "b", lambda pen: pen.rectangle((0, 0, 83, 83), None, "cyan"), "ab")
    model = cuecheck.Classifier(ReadsCyan(1, classes=2), ["a", "b"], size=places.SIDE)
    water = concepts(audit(data, model))["a"]
    assert water["verdict"] != "relies"
    found = audit(data, model, FOLLOWED, allow=[f"concepts:{water['id']}"])
    assert (found.verdict, found.shortcuts[0].probe) == ("relies", "border")


def test_a_place_on_under_half_of_its_class_is_found():
    found = audit(places.write(Path("few"), 60, share=0.45), places.reader(water=1))
    assert concepts(found)["a"]["verdict"] == "relies"


def test_a_place_that_every_other_image_has_some_of_is_tested(places_file):
    data = painted(places_file, "c", lambda pen: pen.rectangle((0, 0, 84, 23), places.WATER), "ac")
    assert concepts(audit(data, places.reader(water=1)))["a"]["frequency"]["c"] > 0.9


def test_many_classes_take_no_more_images_than_asked(places_file):
    data = cuecheck.load_images(places.write(Path("many"), 100))
    labels = np.where(np.arange(300) < 100, 0, np.arange(300) % 4 + 1)
    data = data.with_table(data.table.with_columns(label=labels), list("abcde"))
    model = cuecheck.Classifier(
        torch.nn.Sequential(places.Reader(water=1), torch.nn.ZeroPad1d((0, 2))),
        list("abcde"),
        size=places.SIDE,
    )
    result = audit(data, model, settings={"concepts.images": 200}).results["concepts"]
    assert (places.ByColour.seen, result.details["searched"]) == (200, ["a", "b", "c"])
    assert [result.classes[name].verdict for name in "ae"] == ["relies", "inconclusive"]


def test_an_allowed_concept_holds_in_mitigate(places_file):
    allow = [allowing_water(places_file)]
    options = {"test": places.write(Path("other"), 44), "allow": allow, "quiet": True}
    for file in Path("other").glob("*.png"):  # so that they are no copies of the training images
        Image.open(file).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(file)
    settings = {"train.steps": 1, "train.learning_rate": 1e-6, "background.masks": "automatic"}
    model, options = places.reader(water=1), options | {"settings": settings}
    cuecheck.mitigate(
        model, places_file, remedies=["erm"], probes=["concepts"], out="out", **options
    )
    assert concepts(cuecheck.load_audit("out/audits/erm"))["a"]["verdict"] == "measured"
    with pytest.raises(cuecheck.InputError, match="would remove concepts:a-"):
        cuecheck.mitigate(model, places_file, remedies=["background-swap"], **options)


@given(st.integers(0, 2**31), st.text(max_size=30))
def test_an_id_names_its_own_concept_and_near_ones_only(seed, name):
    own, other = functional.normalize(
        torch.randn(2, 384, generator=torch.Generator().manual_seed(seed)), dim=1
    )
    concept = Concept(0, name, "place", own[None], torch.ones(1, dtype=torch.bool), own)
    typed = spelled(concept.id)
    assert typed == concept.id
    assert replace(concept, direction=own + 0.25 * other).is_named_by(typed)
    assert not replace(concept, direction=other).is_named_by(typed)
    assert not replace(concept, class_name=f"{name}山").is_named_by(typed)


def test_no_images_leaves_no_picture_mask_or_patch_feature(places_file):
    found = audit(places_file, no_images=True, out="out")
    assert found.verdict == "relies"
    assert not Path("out/concepts").exists()
    for file in Path("cache").rglob("*.npz"):
        with np.load(file) as held:
            assert "attention" not in held


def test_a_missing_helper_is_an_error_only_if_the_probe_was_named(
    places_file, monkeypatch, tmp_path
):
    monkeypatch.undo()  # of the stand-in, and of the working folder
    monkeypatch.setenv("CUECHECK_CACHE", str(tmp_path / "cache"))
    with pytest.raises(cuecheck.InputError, match=r"dinov2-small cannot be loaded.*hf download"):
        audit(places_file)
    leave_out(monkeypatch, "artefacts", "capture", "colour", "frequency", "texture")
    found = audit(places_file, places.reader(water=1), None)
    assert found.results["concepts"].status == "skipped"
    assert "hf download facebook/dinov2-small" in found.results["concepts"].reason
    assert found.verdict == "relies"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allow": ["concepts:water"]}, "is not a concept's id"),
        ({"settings": {"concepts.vocabulary": "one.txt"}}, "one.txt has fewer than two names"),
    ],
)
def test_bad_input_is_named(places_file, options, message, monkeypatch):
    monkeypatch.setattr(naming, "is_installed", lambda: True)
    Path("one.txt").write_text("# places\nwater\n\n")
    with pytest.raises(cuecheck.InputError, match=message):
        audit(places_file, **options)


def test_names_come_from_the_users_vocabulary_by_siglips_own_scores(places_file, monkeypatch):
    transformers, pieces = (pytest.importorskip(n) for n in ("transformers", "sentencepiece"))
    monkeypatch.setattr(naming, "is_installed", lambda: True)
    words = ["water", "ball", "grass", "sky"]
    Path("words.txt").write_text("\ufeff" + "\r\n".join(words), "utf-8", newline="")
    texts = [f"a photo of {word}." for word in words]
    pieces.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix="pieces", model_type="char", minloglevel=2
    )
    tokeniser = transformers.SiglipTokenizer("pieces.model", model_max_length=24)
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    small["num_attention_heads"] = 1
    config = transformers.SiglipConfig(
        text_config={**small, "vocab_size": 40}, vision_config={**small, "patch_size": 112}
    )
    network = transformers.SiglipModel(config).eval()
    for part in (network, tokeniser):
        part.save_pretrained("siglip")
    seen, name = [], naming.names_for
    monkeypatch.setattr(
        naming, "names_for", lambda views, *a: seen.extend(v for _, v in views) or name(views, *a)
    )

    found = audit(
        places_file, settings={"concepts": {"vocabulary": "words.txt", "name_model": "siglip"}}
    )
    tokens = tokeniser(texts, padding="max_length", return_tensors="pt")["input_ids"]
    own = [network(tokens, 2 * view - 1).logits_per_image.mean(0).argmax() for view in seen]
    assert [one["name"] for one in concepts(found).values()] == [words[n] for n in own]
    assert all(one.name in one.sentence for one in found.shortcuts)
    water = seen[list(concepts(found)).index("a")]
    filled, crops = (255 * water.movedim(1, -1) - torch.tensor(places.WATER)).abs().chunk(2)
    assert filled.mean() < 10
    # The crops are left unfilled, and keep off the disc, which would be over half of a middle one.
    on_disc = (crops.amax(3) > 50).float().mean((1, 2))
    assert all(0.05 < share < 0.25 for share in on_disc)

    unnamed = audit(places_file, settings={"concepts.name_model": str(Path.cwd())})
    assert "The concepts have no names" in unnamed.results["concepts"].notes[0]
    assert unnamed.verdict == "relies"
