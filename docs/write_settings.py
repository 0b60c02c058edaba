"""Writes settings.md from the code: `python docs/write_settings.py`."""

from pathlib import Path

from cuecheck.workflows.catalogue import catalogue

PAGE = Path(__file__).with_name("settings.md")
OPENING = """\
<!-- Written by docs/write_settings.py. Edit the code, not this file. -->
# Settings

Give a setting as `--set NAME=VALUE`, in [a plan](audit.md#a-plan-in-a-file), or in Python as
`settings={"NAME": VALUE}`. Separate the items of a list with commas. `cuecheck list` prints the
same settings, with those of your own [plug-ins](plugins.md).
"""


def default(value):
    if value is None or value in ("", (), []):
        return ""
    if isinstance(value, tuple | list):
        return f"`{','.join(map(str, value))}`"
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return f"`{value:.4g}`" if isinstance(value, float) else f"`{value}`"


def row(setting):
    choices = ", ".join(f"`{choice}`" for choice in setting["choices"])
    meaning = " ".join(filter(None, [setting["description"], choices and f"One of {choices}."]))
    meaning = meaning.replace("|", "\\|")
    return f"| `{setting['name']}` | {default(setting['default'])} | {meaning} |"


def entry(heading, described):
    lines = [heading, "", " ".join(described["description"].split("\n\n")[0].split()), ""]
    if described["settings"]:
        lines += ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
        lines += [*map(row, described["settings"]), ""]
    return lines


def page():
    listed, lines = catalogue(), [OPENING]
    for group in ("probes", "scans", "remedies", "benchmarks"):
        lines += [f"## {group.capitalize()}", ""]
        for name, described in listed[group].items():
            lines += entry(f"### {name}", described)
    for name in ("train", "domains"):
        lines += entry(f"## {name}", listed[name])
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
