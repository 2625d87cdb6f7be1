"""Run `transformers serve` on a Unix socket, for which it has no option. The socket's path is the first argument."""

import socket
import sys
from typing import Any

import typer
from transformers.cli.serve import Serve


class _ServeOnUnixSocket(Serve):
    def run(self, *_: Any, **__: Any) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(sys.argv[1])
        super().run(listener)


if __name__ == "__main__":
    app = typer.Typer(pretty_exceptions_enable=False)
    app.command()(_ServeOnUnixSocket)
    app(sys.argv[2:])
