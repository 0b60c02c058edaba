"""The figures in a folder of results: measured ones, and those of transcribed studies."""

import re

from scoring import store
from scoring.experiments import EXPERIMENTS

_NUMBER = re.compile(r"[−+]?\d+(?:\.\d+)?")


class Results:
    def __init__(self, folder):
        self.folder = folder
        self.units = {
            name: [r for unit in each if (r := store.read(folder / name / f"{unit}.json"))]
            for name, each in EXPERIMENTS.items()
        }

    def complete(self, name):
        return len(self.units[name]) == len(EXPERIMENTS[name])

    def saved(self, name):
        """What the experiment's scripts saved, by name. Empty until every unit has run."""
        units = self.units[name] if self.complete(name) else []
        return {key: figures for unit in units for key, figures in unit["saved"].items()}

    def transcribed(self, name):
        file = self.folder / "transcribed" / f"{name}.md"
        return file.read_text(encoding="utf-8").strip() if file.exists() else ""

    def cell(self, name, row, column, table=0):
        """From a transcribed table, so that each figure is written down once."""
        tables = [part for part in self.transcribed(name).split("\n\n") if part.startswith("|")]
        heads, _, *rows = (
            [re.sub("[`*]", "", cell).strip() for cell in line.split("|")[1:-1]]
            for line in tables[table].splitlines()
        )
        cells = rows[row] if isinstance(row, int) else {own[0]: own for own in rows}[row]
        return cells[heads.index(column)]

    def figure(self, name, row, column, table=0, place=0):
        return float(_NUMBER.findall(self.cell(name, row, column, table))[place].replace("−", "-"))
