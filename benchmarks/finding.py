"""How the time to find files by their ids grows with a table's rows.

    python benchmarks/finding.py

Each id names an empty file in one of a hundred folders. The ratio is the time for a row in the
large table to that in the small one, so 1 is linear.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import cuecheck

_LINKS = 10_000  # to one file, which spares the disk a million of them


def seconds_a_row(rows):
    with tempfile.TemporaryDirectory() as folder:
        for part in range(100):
            Path(folder, f"part_{part}").mkdir()
        for row in range(rows):
            file = f"{folder}/part_{row % 100}/{row:07}.png"
            if row % _LINKS == 0:
                (first := Path(file)).touch()
            else:
                os.link(first, file)
        table = Path(folder, "train.csv")
        table.write_text("image_id,label\n" + "".join(f"{n:07},{n % 10}\n" for n in range(rows)))
        began = time.process_time()
        data = cuecheck.load_images(table)
        seconds = time.process_time() - began
    assert data.table["path"][-1] == file.removeprefix(f"{folder}/")
    print(f"{rows:>9,} rows: {seconds:5.1f} s of CPU", flush=True)
    return seconds / rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=(100_000, 1_000_000))
    assert cuecheck.load_images  # imported before the clock starts
    small, large = map(seconds_a_row, parser.parse_args().rows)
    print(f"Ratio of the times for a row: {large / small:.2f}")
