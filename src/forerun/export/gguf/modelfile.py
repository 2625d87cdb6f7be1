"""Write the Ollama Modelfile that goes with a GGUF file."""

from contextlib import suppress
from itertools import count
from pathlib import Path

from forerun.core.errors import InputError
from forerun.data import Tokenizer
from forerun.export.gguf.ollama_template import UntranslatableTemplateError, find_switch, go_template
from forerun.inference.sampling_defaults import SamplingDefaults
from forerun.runs.listener import Listener

_FIRST_OLLAMA_WITH_JINJA = "0.30.0"


def _template_lines(tokenizer: Tokenizer, is_chat: bool, listener: Listener) -> list[str]:
    """Without a TEMPLATE, a recent Ollama runs the Jinja template in the GGUF file, and an older one runs none."""
    if not is_chat:
        return ['TEMPLATE """{{ .Prompt }}"""']
    advice = f"Use Ollama {_FIRST_OLLAMA_WITH_JINJA} or later, which runs the template in the GGUF file."
    try:
        template = go_template(tokenizer)
        switch = find_switch(tokenizer)
    except (UntranslatableTemplateError, InputError) as error:
        listener.say(f"The chat template cannot be translated for the Modelfile: {error}. {advice}")
        return [f"REQUIRES {_FIRST_OLLAMA_WITH_JINJA}"]
    if switch:
        listener.say(f"The chat template reacts to {switch!r} in a message, which a Modelfile cannot. {advice}")
        # A recent Ollama prefers a Jinja template that mentions tools, so the translation then serves only older ones.
        if "tools" not in str(tokenizer.chat_template):
            return [f"REQUIRES {_FIRST_OLLAMA_WITH_JINJA}"]
    return [f'TEMPLATE """{template}"""']


def _parameter_lines(tokenizer: Tokenizer, context: int) -> list[str]:
    """Neutral settings are written too, or Ollama would use its own, such as a top-k of 40."""
    sampling = SamplingDefaults.from_generation_config(tokenizer.generation_config)
    settings = {
        "temperature": f"{sampling.temperature:g}",
        "top_k": str(sampling.top_k),
        "top_p": f"{sampling.top_p:g}",
        "min_p": f"{sampling.min_p:g}",
        "repeat_penalty": f"{sampling.repetition_penalty:g}",
    }
    if sampling.repetition_penalty != 1:
        settings["repeat_last_n"] = str(context)
    # A Modelfile has no escapes, and drops what is not printable. The GGUF file also has the stop tokens, by id.
    stops = [tokenizer.decode([token]) for token in tokenizer.stop_ids]
    lines = [f"PARAMETER stop {_quoted(text)}" for text in stops if text and text.isprintable()]
    return lines + [f"PARAMETER {name} {value}" for name, value in settings.items()]


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text else f'"{text}"' if text != text.strip() or text.startswith("<") else text


def write_modelfile(gguf: Path, tokenizer: Tokenizer, is_chat: bool, context: int, listener: Listener) -> Path | None:
    """Write NAME.Modelfile beside NAME.gguf, or a numbered one if a different file has that name."""
    if not gguf.name.isprintable():
        listener.say("No Ollama Modelfile was written, because it could not hold the name of the GGUF file.")
        return None
    lines = [f"FROM {_quoted(f'./{gguf.name}')}"]
    lines += _template_lines(tokenizer, is_chat, listener)
    lines += _parameter_lines(tokenizer, context)
    content = "\n".join([*lines, ""]).encode()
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
