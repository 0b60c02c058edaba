"""MkDocs hooks that add the README and other files from outside docs/ to the site.

Links are written to work in the repository, so those that cross the edge of docs/ are mended.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    paths = [ROOT / "CHANGELOG.md", ROOT / "LICENSE", *(ROOT / "examples").glob("*.*")]
    names = {path.relative_to(ROOT).as_posix(): path for path in paths}
    for name, path in {"index.md": ROOT / "README.md", **names}.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\((docs|\.\.)/", "](", markdown)
