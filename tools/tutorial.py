"""Runs docs/tutorial.md as it is written, on the reference pets, and times each command."""

import re
import resource
import shutil
import subprocess

import common


def blocks(text):
    """Each fenced block's language and content."""
    return re.findall(r"^```(\w+)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def main():
    home = common.OUTPUT / "tutorial"
    shutil.rmtree(home, ignore_errors=True)
    home.mkdir(parents=True)
    (home / "pets").symlink_to(common.unpacked("pets"))
    for language, content in blocks((common.ROOT / "docs" / "tutorial.md").read_text("utf-8")):
        if language in ("python", "toml"):
            (home / content.splitlines()[0].removeprefix("# ")).write_text(content)
        for line in content.splitlines() if language == "sh" else ():
            print(f"$ {line}", flush=True)
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            status = subprocess.run(line, shell=True, cwd=home).returncode
            if status != ("# exits with 1" in line):
                raise SystemExit(f"That exited with {status}.")
            seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            print(f"{seconds:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
