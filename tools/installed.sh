#!/usr/bin/env bash
# Runs the README's two commands on the committed package, installed from a wheel and from a git URL.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone --quiet "$repository" clone
python3 -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone
rm -rf clone/src clone/build # so that only the installed package can be tested

# The pip that comes with Python 3.11 refuses a git URL without a host.
for source in "file://$(echo "$scratch"/wheels/*.whl)" "git+file://localhost$repository"; do
    rm -rf venv cache demo
    python3 -m venv venv
    venv/bin/pip install --quiet "cuecheck @ $source"
    CUECHECK_CACHE=cache venv/bin/cuecheck demo --out demo
    test -s demo/report.html
    venv/bin/pip install --quiet "cuecheck[test] @ $source"
    (cd clone && ../venv/bin/pytest)
    echo "The demo and the tests ran from $source."
done
