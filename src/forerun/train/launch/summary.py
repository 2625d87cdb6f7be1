"""summary.json: the results of a finished run."""

import lzma
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from forerun.arch import params_active, params_total, params_trainable
from forerun.arch.fp8 import converted_weights
from forerun.data.chat.messages import trained_turns
from forerun.data.scored_tokens import Item, item_of, scored_text
from forerun.inference.language_model import default_device, open_unquantized
from forerun.model.generation import Sampling
from forerun.plan.resolve.sft import chat_figures
from forerun.runs.events import RunResult
from forerun.runs.statistics import run_statistics
from forerun.train.launch.restarts import Launch

FORMAT_VERSION = 1
_PROMPT_CHARACTERS = 60
_QUESTION_CHARACTERS = 400
_SAMPLE_TOKENS = 100
_MAX_SHARDED_PARAMS_TO_SAMPLE = 20_000_000
# The default preset allocates 94 MB for each document. A dictionary of the document's size compresses the same.
_XZ_MIN_DICTIONARY_BYTES = 4096


def _sample(launch: Launch, first: Item) -> dict[str, str] | None:
    """Generate from the exported files, which checks that they load. Skip a large sharded or offloaded model."""
    layout, params = launch.job.layout, params_total(launch.job.shape)
    if (layout.splits_weights or layout.offload != "none") and params > _MAX_SHARDED_PARAMS_TO_SAMPLE:
        return None
    launch.listener.stage("Generating a sample")
    model = open_unquantized(str(launch.run.model), launch.listener, default_device())
    sampling = Sampling(max_tokens=_SAMPLE_TOKENS)
    if isinstance(first, str):
        start = first[:_PROMPT_CHARACTERS]
        prompt = start.rpartition(" ")[0].rstrip() or start
        return {"prompt": prompt, "text": model.generate_text(prompt, sampling)}
    messages = first["messages"][: trained_turns(first["messages"])[0]]
    return {
        "prompt": messages[-1]["content"][-_QUESTION_CHARACTERS:] + "\n",
        "text": model.generate_reply(messages, sampling, first.get("tools")),
    }


def xz_bits_per_byte(texts: list[str]) -> float:
    """Compress each document separately, because the model also scores each one separately."""
    documents = [text.encode() for text in texts]
    compressed_bytes = 0
    for document in documents:
        dictionary_bytes = max(len(document), _XZ_MIN_DICTIONARY_BYTES)
        filters = [{"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": dictionary_bytes}]
        compressed_bytes += len(lzma.compress(document, filters=filters))
    return 8 * compressed_bytes / sum(map(len, documents))


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def summarize(launch: Launch, result: RunResult) -> dict[str, Any]:
    run, job, prepared = launch.run, launch.job, launch.prepared
    items = list(map(item_of, run.validation_records()))
    return {
        "format_version": FORMAT_VERSION,
        "run": str(run.path),
        **result.model_dump(exclude={"step"}),
        "val_xz_bits_per_byte": xz_bits_per_byte(list(map(scored_text, items))),
        "val_documents": len(items),
        "earlier_finishes": [
            {"step": finish.step, "val_loss": finish.val_loss}
            for finish in run.identity().finishes
            if finish.step < result.step and finish.validation_fingerprint == run.validation_fingerprint()
        ],
        **run_statistics(run),
        "params_total": params_total(job.shape),
        "params_active": params_active(job.shape),
        "params_trainable": params_trainable(job.shape),
        "precision": job.train.precision,
        "document_mask": job.train.document_mask,
        "layout": job.layout.model_dump(),
        "fp8_layers": [weight.name.removesuffix(".weight") for weight in converted_weights(job)],
        "chat": chat_figures(prepared, job.train.seq_len) if prepared.is_chat else None,
        "sample": _sample(launch, items[0]),
        "data_fingerprint": prepared.fingerprint,
        "tokenizer_fingerprint": prepared.tokenizer.fingerprint,
        "versions": {"python": platform.python_version()}
        | {package: _version(package) for package in ("forerun", "torch", "tokenizers")},
    }
