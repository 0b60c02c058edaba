#!/usr/bin/env bash
# Installs the committed package outside the checkout, from a wheel and from a git URL, and runs the demo.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
python3 -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir wheels "git+file://$repository"

turn=0
for source in wheels/*.whl "git+file://$repository"; do
    turn=$((turn + 1))
    venv/bin/pip install --quiet "$source"
    CUECHECK_CACHE="cache-$turn" venv/bin/cuecheck demo --out "demo-$turn"
    test -s "demo-$turn/report.html"
    venv/bin/pip uninstall --quiet --yes cuecheck
    echo "The demo ran from $source."
done
