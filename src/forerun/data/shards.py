"""The last stage: token shards, the held-out documents, and the fingerprint of both."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from forerun.data import stages
from forerun.data.chunks import Array, Corpus, Fate
from forerun.data.folder import TOKENIZER, TOKENS, VALIDATION
from forerun.data.tokenizer import Tokenizer
from forerun.data.workers import Workers
from forerun.job.files import whole_file


def write_shards(
    corpus: Corpus,
    held: Array,
    tokenizer: Tokenizer,
    shares: list[float] | None,
    accounting: dict[str, Any],
    work: Path,
    workers: Workers,
) -> dict[str, Any]:
    """Write the tokens, add their counts to `accounting`, and give the manifest's entries that describe them."""
    dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
    token_bytes = np.dtype(dtype).itemsize
    training = [source for source in accounting["sources"] if source["role"] == "training"]
    first_training_source = len(accounting["sources"]) - len(training)
    for source in training:
        source["train_tokens"] = 0
    accounting["train_documents"] = accounting["train_bytes"] = 0
    tasks = []
    shards: list[dict[str, Any]] = []
    for number in range(len(corpus.chunks)):
        documents = corpus.kept(corpus.chunk_range(number))
        sizes = corpus.index["size"][documents].astype(np.int64) - held[documents]
        documents, sizes = documents[sizes > 0], sizes[sizes > 0]
        if len(documents):
            source_number = int(np.searchsorted(corpus.source_firsts, documents[0], side="right")) - 1
            # The recipe's key is in the name, so that a run never reads on in text that was rebuilt under it.
            name = f"{work.name[:8]}-{len(shards):06d}.bin"
            shard: dict[str, Any] = {"file": name, "source": source_number - first_training_source}
            spans = corpus.spans(documents, 0, sizes)
            tasks.append((work / TOKENS / shard["file"], spans, work / TOKENIZER, tokenizer.fingerprint, dtype))
            shards.append(shard)
            accounting["train_documents"] += len(documents)
            accounting["train_bytes"] += int(sizes.sum())
    workers.map("tokenize", stages.tokenize_shard, tasks)

    train_digest = xxhash.xxh3_128()  # of the stream, so it does not matter where one shard ends and the next begins
    for shard in shards:
        content = (work / TOKENS / shard["file"]).read_bytes()
        train_digest.update(content)
        shard["tokens"] = len(content) // token_bytes
        training[shard["source"]]["train_tokens"] += shard["tokens"]

    documents = np.flatnonzero(held)
    documents = documents[corpus.index["fate"][documents] == Fate.KEPT]
    # The draw took the lowest values of one half of the hash, so the other half gives an order independent of it.
    documents = documents[np.argsort(corpus.index["hash_rest"][documents], kind="stable")]
    skipped_bytes = corpus.index["size"][documents].astype(np.int64) - held[documents]
    validation_digest, validation_tokens = xxhash.xxh3_128(), 0
    with whole_file(work / VALIDATION) as file:
        for texts in stages.text_batches(corpus.spans(documents, skipped_bytes)):
            content = stages.packed(tokenizer, texts, dtype)
            validation_digest.update(content)
            validation_tokens += len(content) // token_bytes
            file.writelines(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n" for text in texts)
    accounting["validation_documents"] = len(documents)
    accounting["validation_tails"] = int(np.count_nonzero(skipped_bytes))
    accounting["validation_bytes"] = int(held[documents].sum(dtype=np.int64))
    accounting["validation_tokens"] = validation_tokens

    mixture = [shares, [source["train_tokens"] for source in training]] if shares else None
    identity = [train_digest.hexdigest(), validation_digest.hexdigest(), dtype, mixture]
    other_files = [work / VALIDATION, *sorted((work / TOKENIZER).iterdir())]
    return {
        "fingerprint": xxhash.xxh3_128_hexdigest(json.dumps(identity).encode()),
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
        "token_dtype": dtype,
        "shards": shards,
        "file_bytes": {path.relative_to(work).as_posix(): path.stat().st_size for path in other_files},
    }
