"""The `forerun` command: the only place that prints or exits."""


def main() -> None:
    from forerun.cli.commands import app

    app(prog_name="forerun")
