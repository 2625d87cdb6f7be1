"""summary.json: a finished run in figures."""

import json
import lzma
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from forerun.counts import params_active, params_total, state_bytes
from forerun.data import Prepared
from forerun.job.resolved import ResolvedJob
from forerun.release.generate import Sampling, generate_text
from forerun.release.loading import open_model
from forerun.runs.figures import run_figures
from forerun.runs.folder import FORMAT_VERSION, RunFolder
from forerun.runs.listener import Listener
from forerun.train.trainer import Ending

_PROMPT_CHARACTERS = 60
_SAMPLE_TOKENS = 100
# The default preset allocates 94 MB for each document. A dictionary of the document's size compresses the same.
_XZ_MIN_DICTIONARY_BYTES = 4096


def _validation_texts(run: RunFolder) -> list[str]:
    with run.validation_file.open(encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]


def sample_of(run: RunFolder, listener: Listener) -> dict[str, str]:
    """From the exported files, which shows that they load."""
    start = _validation_texts(run)[0][:_PROMPT_CHARACTERS]
    prompt = start.rpartition(" ")[0].rstrip() or start
    model = open_model(str(run.model), listener)
    listener.stage("Writing a sample")
    return {"prompt": prompt, "text": generate_text(model, prompt, Sampling(max_tokens=_SAMPLE_TOKENS))}


def xz_bits_per_byte(texts: list[str]) -> float:
    """Each document compressed alone, as the model reads it."""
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


def summarise(
    run: RunFolder, job: ResolvedJob, prepared: Prepared, ending: Ending, sample: dict[str, str]
) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "run": str(run.path),
        "stopped_by": ending.stopped_by,
        "val_loss": ending.score.loss,
        "val_bits_per_byte": ending.score.bits_per_byte,
        "val_xz_bits_per_byte": xz_bits_per_byte(_validation_texts(run)),
        "val_documents": ending.score.documents,
        "val_tokens": ending.score.tokens,
        **run_figures(run),
        "params_total": params_total(job.shape),
        "params_active": params_active(job.shape),
        "precision": job.train.precision,
        "document_mask": job.train.document_mask,
        "ranks": [{"state_bytes": state_bytes(job.shape, job.train.optimizer), "communicated_bytes": 0}],
        "offloaded_bytes": 0,
        "sample": sample,
        "data_fingerprint": prepared.fingerprint,
        "tokenizer_fingerprint": prepared.tokenizer.fingerprint,
        "versions": {"python": platform.python_version()}
        | {package: _version(package) for package in ("forerun", "torch", "tokenizers")},
    }
