"""The `cuecheck` command. Heavy imports wait inside the commands, so that --help is instant."""

from cuecheck.cli.app import app


def main() -> None:
    app(prog_name="cuecheck")
