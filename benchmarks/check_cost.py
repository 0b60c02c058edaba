"""The share of a default audit that goes on checking the model, from an empty cache.

Both times are CPU seconds of one run, which includes loading the model. The checks are those of
its preprocessing, channels, outputs and class order, and its identity in the cache.
"""

import argparse
import os
import tempfile
import time
from collections import Counter

import cuecheck
from cuecheck.engine import engine
from cuecheck.models import huggingface, sources
from cuecheck.probing import binding

CHECKS = [
    (sources, "match_transform"),
    (huggingface, "_processor_spec"),
    (cuecheck.Classifier, "_choose_channels"),
    (binding, "_order_by_answers"),
    (engine, "identity_of"),
]


def timed(function, seconds):
    def call(*arguments):
        began = time.process_time()
        try:
            return function(*arguments)
        finally:
            seconds[function.__name__] += time.process_time() - began

    return call


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--weights")
    parser.add_argument("--mean")
    parser.add_argument("--std")
    options = vars(parser.parse_args())
    data, seconds = options.pop("data"), Counter()
    for owner, name in CHECKS:
        setattr(owner, name, timed(getattr(owner, name), seconds))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CUECHECK_CACHE"] = folder
        began = time.process_time()
        audit = cuecheck.audit(cuecheck.load_model(**options), data, quiet=True)
        whole = time.process_time() - began
    for name, spent in seconds.most_common():
        print(f"{name:<18}{spent:8.3f} s")
    checks = sum(seconds.values())
    added = checks / (whole - checks)
    print(f"{audit.images.used:,} images took {whole:.1f} s. The checks added {added:.2%}.")


if __name__ == "__main__":
    main()
