"""Write the Ollama Modelfile that goes with a GGUF file."""

from contextlib import suppress
from itertools import count
from pathlib import Path

from forerun.core.errors import InputError
from forerun.data import Tokenizer
from forerun.export.gguf.ollama_template import UntranslatableTemplateError, go_template
from forerun.runs.listener import Listener

# Ollama's names for the settings in generation_config.json.
_SAMPLING = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "repetition_penalty": "repeat_penalty"}


def modelfile_text(gguf_name: str, tokenizer: Tokenizer, is_chat: bool) -> str:
    template = go_template(tokenizer) if is_chat else "{{ .Prompt }}"
    # A Modelfile has no escapes, and drops what is not printable. The GGUF file also has the stop tokens, by id.
    stops = [text for text in (tokenizer.decode([token]) for token in tokenizer.stop_ids) if text.isprintable()]
    settings = {"repetition_penalty": 1} | tokenizer.generation_config  # Ollama would apply a penalty of its own
    lines = [
        f"FROM {_quoted(f'./{gguf_name}')}",
        f'TEMPLATE """{template}"""',
        *(f"PARAMETER stop {_quoted(text)}" for text in stops if text),
        *(
            f"PARAMETER {theirs} {settings[ours]:g}"
            for ours, theirs in _SAMPLING.items()
            if type(settings.get(ours)) in (int, float)
        ),
    ]
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text else f'"{text}"' if text != text.strip() or text.startswith("<") else text


def write_modelfile(gguf: Path, tokenizer: Tokenizer, is_chat: bool, listener: Listener) -> Path | None:
    """Write NAME.Modelfile beside NAME.gguf, or a numbered one if a different file has that name."""
    if not gguf.name.isprintable():
        listener.say("No Ollama Modelfile was written, because it could not hold the name of the GGUF file.")
        return None
    try:
        content = modelfile_text(gguf.name, tokenizer, is_chat).encode()
    except (UntranslatableTemplateError, InputError) as error:
        listener.say(f"No Ollama Modelfile was written, because the chat template cannot be translated: {error}.")
        return None
    first = gguf.with_suffix(".Modelfile")
    paths = (gguf.with_suffix(f".{number}.Modelfile") if number > 1 else first for number in count(1))
    path = next(path for path in paths if _created(path, content) or _holds(path, content))
    if path != first:
        listener.say(f"{first} exists and was left as it is. The new Modelfile is {path}.")
    return path


def _created(path: Path, content: bytes) -> bool:
    with suppress(FileExistsError), path.open("xb") as file:
        file.write(content)
        return True
    return False


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
