"""How commands use a machine's cores, each against a baseline in the same run.

`busy` and `processes` go by the clock, so they need two cores that nothing else is using.
"""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile

from audit_speed import MODEL

import common
from common import timed

RELEASE = "a36ae6d"


def demo():
    """Against the demo of the first release, which is read from the repository's history."""
    archive = ["git", "archive", RELEASE, "src"]
    released = subprocess.run(archive, cwd=common.ROOT, capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(released)) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        tar.extractall(folder)
        baseline = timed("demo", threads=1, source=f"{folder}/src")
    return {"baseline": baseline, "ours": timed("demo", threads=1)}


def busy():
    """The demo on two threads while another program keeps one of two cores busy."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            return {"baseline": timed("demo", threads=1), "ours": timed("demo", threads=2)}
        finally:
            other.kill()


def processes():
    """The default audit of ResNet-18 on Imagenette, in one process and two, on a core each."""
    words = "audit", MODEL, common.unpacked("imagenette_val").resolve() / "images", "--crop", "1"
    one = timed(*words, threads=1)
    return {"baseline": one, "ours": timed(*words, "--processes", "2", threads=2)}


def main():
    parts = {part.__name__: part for part in (demo, busy, processes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    part = parser.parse_args().part
    print(figures := parts[part]())
    common.save(part, figures)


if __name__ == "__main__":
    main()
