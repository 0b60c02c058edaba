name: Shortcut gate
on: pull_request
permissions:
  contents: read
  pull-requests: write
jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "cuecheck[onnx] @ git+https://github.com/OWNER/cuecheck"
      - run: cuecheck audit model.onnx photos/val --fail-on shortcut --out gate
      - if: always() && hashFiles('gate/summary.md')
        run: cat gate/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always() && hashFiles('gate/summary.md') && !github.event.pull_request.head.repo.fork
        run: gh pr comment ${{ github.event.number }} --body-file gate/summary.md
        env:
          GH_TOKEN: ${{ github.token }}
