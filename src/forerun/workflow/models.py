"""The Python API for trained models. Each function returns what its command prints with `--json`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.core.errors import InputError
from forerun.core.extras import require_extra
from forerun.core.files import check_utf8
from forerun.core.os_errors import explained_failures
from forerun.inference.model_formats import check_new_folder
from forerun.job.load import load_job
from forerun.runs.folder import RunFolder
from forerun.runs.listener import SILENT, Listener
from forerun.serve.registry import DEFAULT_NAME, Reference, checked_name, find_run, open_registry, resolve_model
from forerun.workflow.commands import AnyPath, Json, Paths
from forerun.workflow.reading import build_reading_spec, prepare_jsonl_path

if TYPE_CHECKING:
    from forerun.data import Tokenizer
    from forerun.evaluate.predictions import PredictionOptions
    from forerun.inference.language_model import LanguageModel
    from forerun.inference.session import Session
    from forerun.inference.stored_model import StoredModel
    from forerun.job.data_spec import DataSpec
    from forerun.serve.server import Server


_MIN_DRIFT_TOKENS = 4096


def _check_tolerance(tolerance: float) -> None:
    if not 0 <= tolerance <= 1:
        raise InputError("--tolerance must be a fraction from 0 to 1, such as 0.01 for 1%.")


@contextmanager
def _found(model: AnyPath, listener: Listener) -> Iterator["StoredModel"]:
    from forerun.export.loading import find_model

    with resolve_model(str(model), None) as source:
        yield find_model(source.files(), listener)


def _open_to_score(model: AnyPath, listener: Listener) -> "LanguageModel":
    from forerun.inference.language_model import default_device, load_to_fit

    with _found(model, listener) as stored:
        return load_to_fit(stored, listener, default_device())


def _open_to_generate(model: AnyPath, listener: Listener) -> "LanguageModel":
    from forerun.export.precision import survives_bf16
    from forerun.inference.language_model import default_device, load_for_generation

    with _found(model, listener) as stored:
        survives_rounding = partial(survives_bf16, stored, find_run(str(model)))
        return load_for_generation(stored, listener, default_device(), survives_rounding)


@explained_failures()
def session(
    model: AnyPath,
    *,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    chat: bool | None = None,
    system: str | None = None,
    think: bool = False,
    listener: Listener = SILENT,
) -> "Session":
    """Load the model once. The session's `send(prompt)` returns what `generate` does, and a chat keeps its history."""
    from forerun.inference.session import Session
    from forerun.model.generation import Sampling

    sampling = Sampling(max_tokens, temperature, top_p, seed)
    opened = _open_to_generate(model, listener)
    return Session(opened, sampling, _decide_chat(model, opened.tokenizer, chat, system, think), system, think)


def _decide_chat(model: AnyPath, tokenizer: "Tokenizer", chat: bool | None, system: str | None, think: bool) -> bool:
    """Whether prompts are answered rather than continued. The options of a chat are refused otherwise."""
    from forerun.inference.session import is_chat_model

    if system is not None and system != system.encode(errors="replace").decode():
        raise InputError("The system message is not valid UTF-8.")
    if chat and not tokenizer.chat_template:
        raise InputError(f"{model} has no chat template, so it was not trained to chat. Leave out --chat.")
    is_chat = is_chat_model(tokenizer, find_run(str(model))) if chat is None else chat
    if system is not None and not is_chat:
        raise InputError(f"--system is for chats, and {model} would continue the prompt as plain text. Leave it out.")
    if think and not is_chat:
        raise InputError("--think (think=True in Python) applies only to a chat.")
    return is_chat


@explained_failures()
def generate(
    model: AnyPath,
    prompt: str = "",
    *,
    prompts: Any = None,
    out: AnyPath | None = None,
    samples: int = 1,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int = 0,
    chat: bool | None = None,
    system: str | None = None,
    think: bool = False,
    overrides: Sequence[str] = (),
    listener: Listener = SILENT,
) -> Any:
    """A chat model answers the prompt and any other continues it, unless `chat` says which.

    `prompts` is a file, a Dataset, or a list of dicts or strings. Their predictions are written to `out`, which
    resumes, or are returned as a list of records.
    """
    from forerun.evaluate.predictions import PredictionOptions, default_unless_given
    from forerun.inference.session import Session
    from forerun.model.generation import Sampling

    sampling = default_unless_given(Sampling(seed=seed), max_tokens, temperature, top_p)
    if prompts is not None:
        if prompt:
            raise InputError("Give one PROMPT or --prompts FILE, not both.")
        options = PredictionOptions(samples, max_tokens, temperature, top_p, seed, system=system, thinks=think)
        return _predict(model, prompts, out, options, chat, overrides, listener)
    if not isinstance(prompt, str):
        raise InputError("`prompt` is one string. Give a file, a Dataset or a list as prompts=.")
    if out is not None or samples != 1 or overrides:
        raise InputError("--out, --samples and --set apply only to --prompts FILE.")
    opened = _open_to_generate(model, listener)
    is_chat = _decide_chat(model, opened.tokenizer, chat, system, think)
    return Session(opened, sampling, is_chat, system, think).send(prompt, listener)


def _predict(
    model: AnyPath,
    source: Any,
    out: AnyPath | None,
    options: "PredictionOptions",
    chat: bool | None,
    overrides: Sequence[str],
    listener: Listener,
) -> Json | list[Json]:
    from forerun.data.readers.prompts import PromptFile, prompts_as_file
    from forerun.evaluate.predictions import Predictor
    from forerun.evaluate.prompts import was_trained_to_reason
    from forerun.export.precision import survives_bf16
    from forerun.inference.language_model import default_device, load_for_generation
    from forerun.inference.model_fingerprint import ModelFingerprint
    from forerun.workflow.predictions import collect_predictions, count_prompts, write_predictions

    data = build_reading_spec((), overrides, has_questions=True)
    run = find_run(str(model))
    with prompts_as_file(source) as prompts_path:
        path = None if out is None else prepare_jsonl_path(out, prompts_path)
        with _found(model, listener) as stored:
            is_chat = _decide_chat(model, stored.tokenizer, chat, options.system, options.thinks)
            options = replace(options, is_chat=is_chat, thinks=options.thinks or was_trained_to_reason(run))
            prompts = PromptFile(prompts_path, data, stored.tokenizer, run.job().data if run else None)
            count = count_prompts(prompts, listener)
            fingerprint = ModelFingerprint(stored)
            survives_rounding = partial(survives_bf16, stored, run)
            opened = load_for_generation(fingerprint.watched, listener, default_device(), survives_rounding)
        predictor = Predictor(opened, fingerprint.hexdigest(), options)
        if path is None:
            return collect_predictions(predictor, prompts, count, listener)
        return write_predictions(predictor, prompts, count, path, listener)


@explained_failures()
def evaluate(model: AnyPath, text: Paths, overrides: Sequence[str] = (), listener: Listener = SILENT) -> Json:
    """`overrides` may set the `data` keys that say how files are read."""
    data = build_reading_spec(text, overrides)
    return _score_text(_open_to_score(model, listener), data, listener)


def _score_text(model: "LanguageModel", data: "DataSpec", listener: Listener) -> Json:
    from forerun.data.readers.files import read_items
    from forerun.evaluate.loss import evaluate_texts

    score = evaluate_texts(model, read_items(data, model.tokenizer), listener)
    counts = {"documents": score.documents, "tokens": score.tokens, "bytes": score.text_bytes}
    return {"loss": score.loss, "bits_per_byte": score.bits_per_byte} | counts


@explained_failures()
def ask(
    model: AnyPath,
    questions: Any,
    *,
    grader: str | None = None,
    text: Paths = (),
    out: AnyPath | None = None,
    step_by_step: bool | None = None,
    samples: int | None = None,
    max_tokens: int | None = None,
    temperature: float = 0.7,
    seed: int = 0,
    overrides: Sequence[str] = (),
    listener: Listener = SILENT,
) -> Json:
    """Run `eval --questions`. `out` gets every reply with its score, and `text` adds what `evaluate` returns."""
    from forerun.data.readers.questions import read_questions
    from forerun.graders import Grader

    data = build_reading_spec(text, overrides, has_questions=True)
    run = find_run(str(model))
    with Grader(grader) as grading:
        asked = read_questions(
            questions,
            data,
            needs_answers=grading.is_built_in,
            shares_spec=bool(text),
            trained_with=run.job().data if run else None,
            notify=listener.say,
        )
        grading.check(asked)
        from forerun.evaluate.prompts import was_trained_to_reason
        from forerun.evaluate.questions import AskOptions, answer_questions
        from forerun.evaluate.reply_file import check_replaceable, write_replies

        options = AskOptions(step_by_step, samples, max_tokens, temperature, seed)
        path = None if out is None else prepare_jsonl_path(out, questions)
        if path:
            check_replaceable(path)
        text_score = _score_text(_open_to_score(model, listener), data, listener) if text else {}
        opened = _open_to_generate(model, listener)
        answers = answer_questions(opened, asked, grading, options, listener, was_trained_to_reason(run))
        if path:
            write_replies(path, answers)
        return answers.summarize() | text_score | ({"path": str(path)} if path else {})


@explained_failures()
def prune(
    model: AnyPath,
    text: Paths,
    out: AnyPath,
    *,
    layers: str | float | None = None,
    ffn: str | float | None = None,
    experts: str | float | None = None,
    tokens: int = 32_768,
    overrides: Sequence[str] = (),
    listener: Listener = SILENT,
) -> Json:
    """Each amount to remove is a count, a fraction below 1, or a percentage such as "25%"."""
    from forerun.export.prune import PruneAmounts, prune_model

    if tokens < 1:
        raise InputError("--tokens must be 1 or more.")
    data = build_reading_spec(text, overrides)
    return prune_model(str(model), data, PruneAmounts(layers, ffn, experts), tokens, Path(out), listener)


@explained_failures()
def export(
    model: AnyPath,
    out: AnyPath,
    *,
    format: str | None = None,
    base: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    text: Paths = (),
    context: int | None = None,
    text_only: bool = False,
    tolerance: float | None = None,
    registry: str | None = None,
    overrides: Sequence[str] = (),
    listener: Listener = SILENT,
) -> Json:
    """The format follows `out`'s suffix unless it is given. Q4_K_M is always a GGUF file, and adds the suffix.

    `format="adapter"` writes a LoRA adapter alone. `base` is the hub id of a base that was trained from a local copy.
    """
    dtype, quantize = dtype and dtype.lower(), quantize and quantize.lower()
    if format not in (None, "hf", "gguf", "adapter") or quantize not in (None, "int8", "q4_k_m"):
        raise InputError("--format takes hf, gguf or adapter, and --quantize takes int8 or q4_k_m.")
    if dtype not in (None, "bf16", "fp32"):
        raise InputError("--dtype takes bf16 or fp32.")
    is_adapter = format == "adapter"
    if is_adapter and (dtype == "bf16" or quantize or context is not None or text_only):
        raise InputError(
            "An adapter is written as it is, in FP32. Leave out --dtype, --quantize, --context and --text-only."
        )
    if base and not is_adapter:
        raise InputError("--base names the base model of an adapter, so it needs --format adapter.")
    out, has_suffix = Path(out), Path(out).suffix.lower() == ".gguf"
    if quantize == "q4_k_m":
        if format == "hf":
            raise InputError("--quantize q4_k_m writes a GGUF file. Leave out --format.")
        if not has_suffix and not out.is_dir():
            out, has_suffix = Path(f"{out}.gguf"), True
        format = "gguf"
    format = format or ("gguf" if has_suffix else "hf")
    if has_suffix != (format == "gguf"):
        raise InputError(f"--out {out} must end in .gguf if and only if the export is a GGUF file.")
    if has_suffix and out.exists():
        raise InputError(f"{out} exists. Choose another --out.")
    check_new_folder(out)
    check_utf8(out.absolute())
    _check_tolerance(tolerance or 0)
    given_data = build_reading_spec(text, overrides)
    if quantize == "q4_k_m":
        from forerun.export.gguf.quantizer import find_quantizer

        find_quantizer()
    if has_suffix:
        require_extra("gguf", "--format gguf")
    elif quantize:
        require_extra("int8", "--quantize int8")
    from forerun.export.exporter import ExportOptions, export_model

    with resolve_model(str(model), registry) as source:
        files = text or source.validation()
        data = given_data if text else build_reading_spec(files, ()) if files else None
        options = ExportOptions(out, has_suffix, dtype, quantize, tolerance, context, text_only, is_adapter, base)
        run = None if source.registered else find_run(str(model))
        measured = export_model(source.files(), run, data, options, listener, source.card())
    checked_on = "the given text" if text else "the validation text" if files else "Python's documentation"
    return {"path": str(out), "format": format, "quantize": quantize, "checked_on": checked_on} | measured


@explained_failures()
def promote(
    model: AnyPath,
    text: Paths = (),
    *,
    questions: AnyPath | None = None,
    name: str = DEFAULT_NAME,
    run: AnyPath | None = None,
    tolerance: float = 0.0,
    engine: str | None = None,
    registry: str | None = None,
    overrides: Sequence[str] = (),
    listener: Listener = SILENT,
) -> Json:
    """A model that is rejected raises no error: `promoted` is false and `reasons` says why."""
    if not text and not questions:
        raise InputError("Give the data to evaluate on: --text FILE, --questions FILE, or both.")
    _check_tolerance(tolerance)
    checked_name(name)
    if Reference.parse(str(model)):
        raise InputError(f"{model} is already registered. To return to a version, run `forerun rollback --to VERSION`.")
    require_extra("mlflow", "`forerun promote`")
    from forerun.data.readers.questions import read_questions
    from forerun.evaluate.promotion_gate import Evaluation
    from forerun.serve.promotion import Promotion

    data = build_reading_spec(text, overrides, has_questions=bool(questions), other_keys=["train.log_samples"])
    train = load_job(None, overrides).train
    log_samples = train.log_samples if "log_samples" in train.model_fields_set else None
    origin = RunFolder(Path(run)) if run else find_run(str(model))
    asked = read_questions(questions, data, shares_spec=bool(text), notify=listener.say) if questions else []
    evaluation = Evaluation(data, asked)
    return Promotion(evaluation, tolerance, engine, listener, log_samples).promote(str(model), origin, registry, name)


@explained_failures()
def rollback(
    name: str = DEFAULT_NAME, *, to: int | None = None, registry: str | None = None, listener: Listener = SILENT
) -> Json:
    with open_registry(registry, name) as opened:
        return opened.roll_back(to, listener)


@contextmanager
def serve(
    model: AnyPath,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str | None = None,
    engine: str | None = None,
    api_key_file: AnyPath | None = None,
    cache_tokens: int = 16_384,
    registry: str | None = None,
    listener: Listener = SILENT,
) -> Iterator["Server"]:
    """Serve the model inside the `with` block. The server's `details` are what `--json` prints."""
    from forerun.inference.client import api_key
    from forerun.inference.engine import ServerOptions
    from forerun.serve.server import default_name, serve_model

    if not 0 <= port < 2**16 or cache_tokens < 256:
        raise InputError("--port must be from 0 to 65535, and --cache-tokens 256 or more.")
    with ExitStack() as stack:
        with explained_failures():
            name = checked_name(name or default_name(str(model)))
            options = ServerOptions(name, engine, api_key(api_key_file), cache_tokens, host, port)
            server = stack.enter_context(serve_model(str(model), registry, options, listener))
        yield server


@explained_failures()
def drift(
    model: AnyPath,
    text: Paths = (),
    *,
    server: str | None = None,
    reference: Paths = (),
    out: AnyPath = "drift.html",
    tokens: int = 32_768,
    latency_factor: float = 2.0,
    api_key_file: AnyPath | None = None,
    registry: str | None = None,
    overrides: Sequence[str] = (),
    listener: Listener = SILENT,
) -> Json:
    """Drift raises no error: the result's `drift` is true."""
    from forerun.inference.client import Client, api_key
    from forerun.serve.drift_check import check_server, check_text, report_drift

    if not text and not server:
        raise InputError("Give something to check: --text FILE, --server ADDRESS, or both.")
    if server and not Reference.parse(str(model)):
        raise InputError("--server compares with answers recorded at promotion. Give MODEL as NAME@production.")
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} should name an .html file.")
    if tokens < _MIN_DRIFT_TOKENS or not 1 <= latency_factor <= 1e6:
        raise InputError(f"--tokens must be {_MIN_DRIFT_TOKENS} or more, and --latency-factor from 1 to a million.")
    data = build_reading_spec(text, overrides)
    client = Client(server, api_key(api_key_file)) if server else None
    with resolve_model(str(model), registry) as source:
        # Measure the server's latency first, while this process is still idle.
        server_result = check_server(source, client, latency_factor, listener) if client else None
        reference_data = build_reading_spec(reference, overrides) if reference else None
        text_result = check_text(source, data, reference_data, tokens, listener) if text else None
    return report_drift(str(model), text_result, server_result, Path(out))
