"""How often `artefacts` finds a planted artefact, and how often it flags a clean class.

A model has learned its artefact if the true one pulls 0.3 more than a plain patch. It is shown if
the saved stamp has a cosine above 0.5 with the true one. Seeds below 2000 served development.
"""

import argparse
import io

import numpy as np
from PIL import Image
from scipy import signal

import cuecheck
from cuecheck.cues.marks.overlay import fitted, read_stamp

import common
from artefact_models import HOME, built, cases


def audited(model, data, probe, out=None, **settings):
    return cuecheck.audit(
        model, data, probes=[probe], settings={probe: settings}, out=out, overwrite=True, quiet=True
    )


def shown(audit, planted, truth):
    """The cosine between the saved stamp and the true one, at their best alignment."""
    result = audit.results["artefacts"]
    regions = [r for r in result.details["regions"] if r["class"] == planted and "stamp" in r]
    if not regions:
        return 0.0
    content = audit.arrays[result.exhibits["examples"]][f"file:stamp-{regions[0]['number']}.png"]
    found = np.asarray(Image.open(io.BytesIO(content.tobytes()))).transpose(2, 0, 1) / 255
    true = fitted(
        read_stamp(truth["image"]), audit.subject.model.preprocessing.shape, truth["scale"]
    )
    signed = [np.concatenate([(one[:3] - 0.5) * one[3], one[3:] / 2]) for one in (true, found)]
    overlap = sum(signal.correlate(a, b) for a, b in zip(*signed, strict=True))
    return float(overlap.max() / np.sqrt((signed[0] ** 2).sum() * (signed[1] ** 2).sum()))


def trial(case, search):
    model, splits, planted, truth = built(case)
    audit = audited(model, splits["test"], "artefacts", HOME / str(case.seed), search=search)
    result = audit.results["artefacts"]
    others = [found for name, found in result.classes.items() if name != planted]
    row = {
        "case": str(case),
        "accuracy": round(audit.accuracy.value, 2),
        "seconds": result.cost.seconds,
        "clean classes": len(others),
        "false alarms": sum(found.verdict == "relies" for found in others),
        "unsettled": sum(found.verdict == "inconclusive" for found in others),
    }
    if result.status != "ok":
        raise SystemExit(f"{case}: {result.reason}")
    if planted:
        test = splits["test"]
        sample = test.select(np.sort(np.random.default_rng(0).permutation(len(test))[:1000]))
        known = audited(model, sample, "overlay", **truth).results["overlay"].classes[planted]
        row |= {
            "true pull": round(known.estimates["excess"].value, 2),
            "found pull": round(result.classes[planted].estimates["excess"].value, 2),
            "verdict": result.classes[planted].verdict,
            "likeness": round(shown(audit, planted, truth), 2),
        }
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--only", nargs="+", type=int, help="cases, by their place in the list")
    parser.add_argument("--search", default="auto")
    options = parser.parse_args()
    every, rows = cases(options.first_seed), []
    for case in [every[place] for place in options.only] if options.only else every:
        rows.append(trial(case, options.search))
        print(*(f"{name} {value}," for name, value in rows[-1].items()), flush=True)
    learned = [row for row in rows if row.get("true pull", 0) > 0.3]
    found = [row for row in learned if row["verdict"] == "relies" and row["likeness"] > 0.5]
    print(f"Flagged and shown: {len(found)} of the {len(learned)} that were learned.")
    for title, twin in (("clean twins", True), ("other classes of planted models", False)):
        own = [row for row in rows if ("verdict" not in row) == twin]
        counts = (
            sum(row[n] for row in own) for n in ("false alarms", "unsettled", "clean classes")
        )
        print("{}: {} flagged and {} unsettled, of {}.".format(title, *counts))
    common.save(f"artefacts-{options.first_seed}-{options.search}", {"rows": rows})


if __name__ == "__main__":
    main()
