"""`forerun generate`: answer or continue one prompt, or hold a conversation on standard input."""

import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from forerun import workflow
from forerun.cli.progress import printable
from forerun.cli.shell import AsJson, Model, command_group, print_result, working

if TYPE_CHECKING:
    from forerun.inference.session import Session

app = command_group()


@app.command()
def generate(
    model: Model,
    prompt: Annotated[
        str, typer.Argument(help="- reads it from standard input. Default: a conversation, or a new document.")
    ] = "",
    max_tokens: Annotated[int, typer.Option(help="The maximum number of new tokens.")] = 200,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, typer.Option(help="The cumulative probability for nucleus sampling.")] = 0.95,
    seed: int = 0,
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--no-chat", help="Answer the prompt, or continue it. Default: a chat model answers."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message of a chat.")] = None,
    think: Annotated[
        bool, typer.Option("--think", help="Turn reasoning on, in a model that has a switch for it.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Chat with a chat model, or continue a prompt with any other."""
    with working() as listener:
        if prompt == "-" and not (prompt := _decoded(sys.stdin.buffer.read()).removesuffix("\n")):
            raise workflow.InputError("Standard input is empty, so there is no prompt.")
        _decoded(prompt.encode(errors="surrogatepass"))  # before the model takes its time to load
        session = workflow.session(
            model,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            seed=seed,
            chat=chat,
            system=system,
            think=think,
            listener=listener,
        )
        result = session.send(prompt, listener) if prompt or not session.is_chat else None
    if result is None:
        _converse(session, as_json)
    else:
        print_result(result, as_json, lambda _: ("" if session.is_chat else prompt) + result["text"])


def _decoded(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise workflow.InputError("The prompt is not valid UTF-8.") from None


def _converse(session: "Session", as_json: bool) -> None:
    """Each line is a message. At a terminal, a message that fails does not end the conversation."""
    at_terminal, status = sys.stdin.isatty(), 0
    try:
        for line in filter(bytes.strip, _typed_lines() if at_terminal else sys.stdin.buffer):
            try:
                with working() as listener:
                    try:
                        reply = session.send(_decoded(line).rstrip("\r\n"), listener)
                    except KeyboardInterrupt:
                        status = 128 + signal.SIGINT
                        break
            except typer.Exit:
                if not at_terminal:
                    raise
                continue
            if at_terminal or not as_json:
                typer.echo(printable(reply["text"]), err=as_json)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    if not (at_terminal or status or any(message["role"] == "user" for message in session.messages)):
        with working():
            raise workflow.InputError("Standard input has no message. Give a prompt, or --no-chat for a new document.")
    if as_json:
        print_result({"messages": session.messages}, as_json, str)
    raise typer.Exit(status)


def _typed_lines() -> Iterator[bytes]:
    typer.echo("Type a message and press Enter. Ctrl-D or Ctrl-C ends the conversation.", err=True)
    if edits_lines := sys.stdout.isatty():  # line editing writes to standard output
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and history)
    try:
        while True:
            typer.echo("" if edits_lines else "> ", nl=False, err=True)
            yield input("> " if edits_lines else "").encode(errors="surrogatepass")
    except EOFError:
        typer.echo(err=True)
