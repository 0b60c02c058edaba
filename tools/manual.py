"""Runs the manual's `cuecheck` commands and Python blocks, as written, on small stand-ins.

    PYTHONPATH=benchmarks python tools/manual.py [PAGE ...]

A command gains only options that lower its effort. It fails unless it exits with 0, or with 1 under
`--fail-on`; an input with no stand-in in manual_inputs.py makes it exit with 2. Each page has a
folder and a log in output/manual. tutorial.py runs the tutorial.
"""

import argparse
import contextlib
import functools
import importlib
import os
import re
import shlex
import shutil
import sys
import time
import traceback
import types
from pathlib import Path
from unittest import mock

import manual_inputs as inputs
from tutorial import blocks

import cuecheck
from cuecheck.cli import app

import common

ELSEWHERE = ("tutorial", "scorecard", "benchmarks")
LIBRARIES = {"cuecheck": "", "torchvision": "", "onnxruntime": "", "safetensors": ".torch"}
BRIEF_TRAINING = {"train.steps": 2, "train.copies": 1}
BRIEF_AUDIT = {"frequency.steps": 2}
PACKAGED = re.compile(r"(?:#|<!--) (\w+/\w+\.\w+)")
FEW_DRAWN = {"train": 80, "val": 32, "test": 32}


def pages():
    found = [common.ROOT / "README.md", *sorted((common.ROOT / "docs").glob("*.md"))]
    # The plug-ins stay registered, and would join the default audits of later pages.
    found.sort(key=lambda page: page.stem == "plugins")
    return {page.stem: page for page in found if page.stem not in ELSEWHERE}


def examples(page):
    for language, content in blocks(page.read_text("utf-8")):
        if PACKAGED.match(content):
            yield add_to_package, content
        elif language == "python":
            yield run_python, content
        for line in content.replace("\\\n", " ").splitlines() if language == "sh" else ():
            words = shlex.split(line, comments=True)
            if words[:1] == ["cuecheck"] and words[1:2] != ["demo"]:
                yield run_command, shlex.join(words)


def meanings(example, usual, special=inputs.SPECIAL):
    fitting = (names for key, names in special.items() if key in example)
    return functools.reduce(dict.__or__, fitting, usual)


def provide(example, named):
    """Links a stand-in to each input that an earlier example of the page has not written."""
    for link in [path for path in Path().rglob("*") if path.is_symlink()]:
        link.unlink()
        with contextlib.suppress(OSError):
            link.parent.rmdir()  # if it was made only for the link
    files = meanings(example, inputs.FILES)
    for word in named:
        fitting = [name for name in files if f"{word}/".startswith(f"{name}/")]
        link = Path(max(fitting, key=len, default="."))
        if not link.exists() and str(link) not in inputs.PLACEHOLDERS:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(files[str(link)]())


def lower_effort(words):
    line, settings, options = " ".join(words), {}, []
    if words[0] == "make" and words[1] == "cue-conflict":
        settings = {"cue-conflict.images": 32, "cue-conflict.checks": "false"}
    elif words[0] == "make" and not re.search(r"\.(data|simple)=", line):
        settings = {f"{words[1]}.{split}": count for split, count in FEW_DRAWN.items()}
    if words[0] == "mitigate":
        settings |= BRIEF_TRAINING
        if "--remedy auto" in line or "--remedy" not in line:
            settings["auto.rounds"] = 1
    if "--leave-one-domain-out" in words:
        settings |= {"domains.hold_out": "sketch", "train.batch_size": 12}
    elif words[0] in ("audit", "mitigate") and "--probe" not in words and ".npz" not in line:
        settings |= BRIEF_AUDIT
    if re.search(r"\b(timm|hf):", line):
        options += ["--size", "32"]
    if "--processes" in words:
        options += ["--processes", "2"]
    return options + [f"--set={name}={value}" for name, value in settings.items()]


def run_command(line):
    words = shlex.split(line)[1:]
    if "--labelled" in words:
        inputs.fill_in(Path(words[words.index("--labelled") + 1]))
    # Examples without --out are alternatives, and would otherwise refuse each other's folder.
    for default in Path().glob("cuecheck-*"):
        shutil.rmtree(default)
    written = {"make": 2, "export": 2}.get(
        words[0], words.index("--out") + 1 if "--out" in words else 0
    )
    read = " ".join(word for place, word in enumerate(words) if place != written)
    provide(line, re.findall(r"[\w./-]+", read.removeprefix(f"make {words[1]}")))
    filled = meanings(line, inputs.PLACEHOLDERS)
    words = [str(filled[word]()) if word in inputs.PLACEHOLDERS else word for word in words]
    words += lower_effort(words)
    print(f"$ cuecheck {shlex.join(words)}", flush=True)
    try:
        app(words, prog_name="cuecheck")
    except SystemExit as end:
        if end.code not in ((0, 1) if "--fail-on" in words else (0,)):
            raise RuntimeError(f"It exited with {end.code}.") from None


def briefly(mitigate):
    def call(*arguments, settings=None, **options):
        more = {} if options.get("leave_one_domain_out") else BRIEF_AUDIT
        more = more if "remedies" in options else more | {"auto.rounds": 1}
        return mitigate(*arguments, settings=BRIEF_TRAINING | more | (settings or {}), **options)

    return call


def run_python(source):
    """In a module of its own, with the libraries and variables that it takes as given."""
    module = sys.modules["example"] = types.ModuleType("example")
    code = compile(source, "example", "exec")
    variables = meanings(source, inputs.VARIABLES, inputs.SPECIAL_VARIABLES)
    for name in code.co_names:
        if name in LIBRARIES:
            importlib.import_module(name + LIBRARIES[name])
            setattr(module, name, sys.modules[name])
        elif name in variables:
            setattr(module, name, variables[name]())
    with contextlib.chdir(fresh(Path("python").absolute())):
        named = re.findall(r'(?<!out=)"([\w./-]+)"', source)
        provide(
            source, [name for name in named if not (name.startswith("fixes/") and "out=" in source)]
        )
        with mock.patch.object(cuecheck, "mitigate", briefly(cuecheck.mitigate)):
            exec(code, vars(module))


def add_to_package(content):
    """Writes a plug-in's file, and imports its package as its entry point would."""
    file = Path(PACKAGED.match(content)[1]).absolute()
    file.parent.mkdir(exist_ok=True)
    file.write_text(content, encoding="utf-8")
    with mock.patch.object(sys, "path", [str(file.parents[1]), *sys.path]):
        importlib.import_module(file.parent.name)


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def passes(run, example, log):
    with (
        log.open("a", encoding="utf-8") as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
    ):
        try:
            run(example)
        except Exception:
            traceback.print_exc()
            return False
    return True


def main():
    known = pages()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pages", nargs="*", metavar="PAGE", help="Such as README or probes.")
    chosen = [Path(name).stem for name in parser.parse_args().pages] or list(known)
    if unknown := set(chosen) - set(known):
        parser.error(f"{', '.join(unknown)} is not among {', '.join(known)}.")
    fresh(inputs.STORE)
    os.environ["CUECHECK_CACHE"] = str(fresh(inputs.HOME / "cache"))
    outcomes = []
    for name in (name for name in known if name in chosen):
        log = inputs.HOME / f"{name}.log"
        log.unlink(missing_ok=True)
        with contextlib.chdir(fresh(inputs.HOME / name)):
            for run, example in examples(known[name]):
                began = time.process_time()
                outcomes.append(passes(run, example, log))
                word, seconds = "ok" if outcomes[-1] else "FAILED", time.process_time() - began
                print(f"{word:6} {seconds:3.0f} s  {name}: {example.splitlines()[0]}", flush=True)
    print(f"{sum(outcomes)} of {len(outcomes)} ran, in {time.process_time():.0f} CPU seconds.")
    if not all(outcomes):
        raise SystemExit(f"The logs are in {inputs.HOME}.")


if __name__ == "__main__":
    main()
