"""Every study on the scorecard, as the files in studies/ list them.

A study is a table of units. Each unit is a command in benchmarks/, under its result file's name.
"""

import tomllib
from pathlib import Path

EXPERIMENTS = {
    name: units
    for file in sorted(Path(__file__).with_name("studies").glob("*.toml"))
    for name, units in tomllib.loads(file.read_text(encoding="utf-8")).items()
}
