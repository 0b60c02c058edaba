"""The default `mitigate` on the zoo: is `auto` recommended, and what does it leave of the cue?

It runs every planted model whose true pull is 0.25 or more, models with two cues at once, and
innocent models. Pulls and accuracies are true ones, found with the planted cue and with no probe.
"""

import argparse
import io
import json
import re
import shutil
import time
from contextlib import redirect_stderr
from dataclasses import replace

import cuecheck

import common
import zoo
from realistic import RELIANT
from scoring import store


def cases(part):
    planted = [case for case in zoo.cases(part) if case.role == "planted"]
    innocent = [case for case in zoo.cases(part) if case.role == "innocent"]
    if part == "confirming":  # `realistic.py` has found the reliant ones
        files = (store.RESULTS / "realistic").glob("*.json")
        saved = [one for file in files for one in json.loads(file.read_text())["saved"].values()]
        reliant = {audit["name"] for one in saved for audit in one["audits"]}
        planted = [case for case in planted if case.name in reliant]
    return [*planted, *zoo.pairs(part), *innocent]


def chosen(case):
    truth = case.truth()
    return case.cue is None or min(truth["pull"], truth.get("second_pull", 1)) >= RELIANT


def named(case):
    """The model as if it were loaded by timm's name, so that saving it needs no trace."""
    model, name = case.model(), zoo.models.BACKBONES[case.backbone][0]
    sized = {"img_size": zoo.models.SIZE} if "patch16" in name else {}
    model.recipe = f"timm:{name}", {"num_classes": len(case.classes), **sized}
    return model


def expected(printed, out):
    """The seconds that the run promised, with those that it added for what it then found."""
    audits = [cuecheck.load_audit(file.parent) for file in out.glob("audits/*/audit.json")]
    followed = any(audit.results["concepts"].status == "ok" for audit in audits)
    came_true = {"": True, "auto": (out / "audits" / "auto").exists(), "concepts": followed}
    found = re.findall(r"(?:Expected +about|  and) (\d+) (s|min|h)(?: more if (\w+))?", printed)
    units = {"s": 1, "min": 60, "h": 3600}
    return sum(int(count) * units[unit] for count, unit, case in found if came_true[case])


def outcome(case, after, recommended):
    """What the scorecard shows. `after` has the true figures of the models that were saved."""
    before = case.truth()
    if case.cue is None:
        advised = after.get(recommended, before)
        return {"cost": before["accuracy_without"] - advised["accuracy_without"]}
    twin = replace(case, twin=True).truth()["accuracy_without"]
    found = {"cues": " and ".join(filter(None, (case.cue, case.second)))}
    for suffix, truth in {"_before": before, "": after.get("auto", before)}.items():
        found[f"pull{suffix}"] = max(truth["pull"], truth.get("second_pull", -1))
        found[f"lead{suffix}"] = truth["accuracy_without"] - twin
    return found


def row(case, keep):
    model, train, test = named(case), case.manifest("train"), case.manifest()
    out, began = common.OUTPUT / "fixes" / case.name, time.process_time()
    with redirect_stderr(io.StringIO()) as printed:
        comparison = cuecheck.mitigate(
            model, train, test=test, device="cpu", out=out, overwrite=True
        )
    seconds, auto = round(time.process_time() - began), comparison.rows.get("auto")
    failure = auto.failure if auto else comparison.untreated["auto"]
    notes = [failure] if failure else auto.training.notes
    after = {
        name: case.measured(cuecheck.load_model(out / "models" / name))
        for name in {"auto", comparison.recommended}
        if name in comparison.rows and (out / "models" / name).exists()
    }
    promised = expected(printed.getvalue(), out)
    if not keep:
        shutil.rmtree(out)
    return {
        **{name: getattr(case, name) for name in ("name", "role", "task", "cue", "second")},
        **outcome(case, after, comparison.recommended),
        "after": after,
        "recommended": comparison.recommended,
        "advice": comparison.advice,
        "advice_reason": comparison.advice_reason,
        "rows": list(comparison.rows),
        "audit": comparison.rows["original"].shortcuts,
        "notes": notes,
        "seconds": seconds,
        "expected_seconds": promised,
        "timely": promised / 2 <= seconds <= 2 * promised,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("tuning", "confirming"))
    parser.add_argument("pattern", nargs="?", default="", help="only the cases with such names")
    parser.add_argument("--keep", action="store_true", help="keep each run's models and reports")
    options = parser.parse_args()
    rows = []
    for case in cases(options.part):
        if re.search(options.pattern, case.name) and chosen(case):
            rows.append(row(case, options.keep))
            print(*rows[-1].values(), flush=True)
    common.save(re.sub(r"\W+", "-", f"repair {options.part} {options.pattern}"), {"runs": rows})


if __name__ == "__main__":
    main()
