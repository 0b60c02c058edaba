"""What holds for any saved record, whatever it holds and however it is damaged."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuecheck
from cuecheck.results import store
from cuecheck.results.record import SkippedImage
from cuecheck.stats.intervals import Estimate

import helpers

FIXTURES = helpers.TESTS / "fixtures"
RECORDS = {
    "audit-v1": "audit.json",
    "scan-v1": "audit.json",
    "comparison-v1": "comparison.json",
    "domains-v1": "domains.json",
}
rates = st.none() | st.floats(0, 1)


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@settings(max_examples=15)
@given(
    st.lists(st.text(), min_size=3, max_size=3),
    st.builds(Estimate, value=rates, low=rates, high=rates),
)
def test_any_text_and_any_rate_is_saved_exactly(texts, estimate):
    audit = cuecheck.load_audit(FIXTURES / "audit-v1")
    path, reason, label = texts
    audit.images.skipped = [SkippedImage(path=path, reason=reason, label=label)]
    audit.results["frequency"].estimates[label] = estimate
    names = np.array([f"{text}." for text in texts])
    audit.arrays[audit.table]["class_names"] = names
    store.save(audit, Path("out"))
    again = cuecheck.load_audit("out")
    assert again == audit
    assert again.arrays[again.table]["class_names"].tolist() == names.tolist()
    stored = json.loads(Path("out/audit.json").read_text("ascii"), parse_constant=refuse)
    assert stored["images"]["skipped"][0]["path"] == path


def opened(fixture, content):
    if not (folder := Path("saved")).exists():
        shutil.copytree(FIXTURES / fixture, folder)
    (folder / RECORDS[fixture]).write_bytes(content)
    audited = RECORDS[fixture] == "audit.json"
    return (cuecheck.load_audit if audited else cuecheck.load_comparison)(folder)


@pytest.mark.parametrize("fixture", RECORDS)
@given(st.floats(0, 0.999))
def test_a_record_cut_anywhere_is_refused_by_name(fixture, share):
    content = (FIXTURES / fixture / RECORDS[fixture]).read_bytes().rstrip()
    with pytest.raises(cuecheck.InputError, match=RECORDS[fixture]):
        opened(fixture, content[: int(share * len(content))])


@pytest.mark.parametrize("fixture", RECORDS)
@given(st.data(), st.sampled_from([None, "x", -1, 2.5, [], {}]))
def test_a_record_with_any_field_replaced_is_refused_or_can_be_saved_again(fixture, data, value):
    record = part = json.loads((FIXTURES / fixture / RECORDS[fixture]).read_bytes())
    while True:
        key = data.draw(st.sampled_from(list(part if isinstance(part, dict) else range(len(part)))))
        if not (part[key] and isinstance(part[key], dict | list) and data.draw(st.integers(0, 3))):
            break
        part = part[key]
    part[key] = value
    try:
        found = opened(fixture, json.dumps(record).encode())
    except cuecheck.InputError as error:
        assert str(error).startswith("saved")  # noqa: PT017
    else:
        assert opened(fixture, store.to_json(found).encode()) == found


@pytest.mark.parametrize(
    ("field", "value"), [("schema_version", float("inf")), ("ranking", ["no-such-scan"])]
)
def test_a_scan_that_contradicts_itself_is_refused(field, value):
    folder = Path(shutil.copytree(helpers.TESTS / "fixtures" / "scan-v1", "scan"))
    record = json.loads((folder / "audit.json").read_text("utf-8"))
    (folder / "audit.json").write_text(json.dumps({**record, field: value}))
    with pytest.raises(cuecheck.InputError, match=r"audit\.json .* Restore it"):
        cuecheck.load_audit(folder)
