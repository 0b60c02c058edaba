"""The default audit of the zoo's models: is the right cause named first, and are twins spared?

It audits every planted model whose true pull is 0.25 or more, the twin of each on the same images,
and every innocent model on unedited images.
"""

import argparse
import re
import time
from dataclasses import replace

import cuecheck
from cuecheck.results import answer

import common
import zoo

RELIANT = 0.25


def chosen(case):
    return case.cue is None or replace(case, twin=False).truth()["pull"] >= RELIANT


def names_it(shortcut, case):
    """Whether it is the planted cue, on its class. Of two classes, either may be named."""
    cause = f"capture:{shortcut.kind}" if shortcut.probe == "capture" else shortcut.probe
    of_class = shortcut.class_name in (case.target, None) or len(case.classes) == 2
    return shortcut.verdict == "relies" and cause in case.right_causes and of_class


def row(case, out=None):
    began = time.process_time()
    audit = cuecheck.audit(
        case.model(), case.manifest(), device="cpu", quiet=True, out=out, overwrite=True
    )
    first = audit.shortcuts[0] if audit.shortcuts else None
    return {
        **{
            name: getattr(case, name)
            for name in ("name", "role", "task", "backbone", "tuned", "cue")
        },
        "truth": case.truth(),
        "images": audit.images.used,
        "accuracy": audit.balanced_accuracy.value,
        "verdict": audit.verdict,
        "right": bool(first and names_it(first, case)),
        "shortcuts": [[one.key, one.verdict, one.symptoms] for one in audit.shortcuts],
        "pull": first and first.pull.value,
        "accuracy_without": first and first.accuracy_without.value,
        "unsettled": answer.unsettled(audit),
        "probes": {
            name: r.verdict or r.status
            for name, r in audit.results.items()
            if name in audit.plan.probes
        },
        "seconds": round(time.process_time() - began),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("tuning", "confirming"))
    parser.add_argument("pattern", nargs="?", default="", help="only the cases with such names")
    parser.add_argument("--keep", action="store_true", help="save each audit and its report")
    options = parser.parse_args()
    rows = []
    for case in zoo.cases(options.part):
        if re.search(options.pattern, case.name) and chosen(case):
            rows.append(row(case, common.OUTPUT / "audits" / case.name if options.keep else None))
            found = (rows[-1][key] for key in ("verdict", "right", "shortcuts", "unsettled"))
            print(case.name, f"{rows[-1]['truth']['pull']:.2f}", *found, flush=True)
    common.save(
        re.sub(r"\W+", "-", f"realistic {options.part} {options.pattern}"), {"audits": rows}
    )


if __name__ == "__main__":
    main()
