"""The figures in a folder of results."""

from scoring import store
from scoring.experiments import EXPERIMENTS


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
