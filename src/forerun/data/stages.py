"""The tasks that workers run. Each writes its last file last, and returns at once if that file is there."""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import xxhash

from forerun.data import minhash
from forerun.data.chunks import INDEX_ROW, Chunk, Fate, Spans, save_array
from forerun.data.filters import judge
from forerun.data.masking import mask_contacts
from forerun.data.readers import read_file
from forerun.data.records import Broken
from forerun.data.sources import SourceFile
from forerun.data.tokenizer import Tokenizer
from forerun.job.data_spec import DataSpec
from forerun.job.files import whole_file

_DOCUMENT_OVERHEAD_BYTES = 200  # a tiny document costs time and memory beyond its text
_BATCH_BYTES = 1_000_000


def read_files(batch: Chunk, files: list[SourceFile], first_file: int, spec: DataSpec, chunk_bytes: int) -> list[Chunk]:
    """Parse files of one source into chunks, named after the batch."""
    done = batch.path("read.json")
    if done.exists():
        return [Chunk(batch.work, name) for name in json.loads(done.read_bytes())]
    chunks: list[Chunk] = []
    records = ((number, record) for number, file in enumerate(files, first_file) for record in read_file(file, spec))
    while (item := next(records, None)) is not None:
        chunk, rows, filled_bytes = Chunk(batch.work, f"{batch.name}-{len(chunks):05d}"), [], 0
        with whole_file(chunk.path("text")) as text_file:
            while item is not None:
                number, record = item
                if isinstance(record, Broken):
                    size = text_file.write(record.problem.encode(errors="replace"))
                    rows.append((size, record.size, number, record.line, False, Fate.BROKEN, 0, 0))
                else:
                    size = text_file.write(record.utf8)
                    rows.append((size, size, number, record.line, record.continues, Fate.KEPT, 0, 0))
                filled_bytes += size + _DOCUMENT_OVERHEAD_BYTES
                item = next(records, None) if filled_bytes < chunk_bytes else None
        save_array(chunk.path("read.npy"), np.array(rows, INDEX_ROW))
        chunks.append(chunk)
    with whole_file(done) as file:
        file.write(json.dumps([chunk.name for chunk in chunks]).encode())
    return chunks


def clean_chunk(chunk: Chunk, spec: DataSpec) -> None:
    """Filter, mask and hash each document. Dropped ones are masked too, since the accounting page quotes them."""
    if chunk.path("clean.npy").exists():
        return
    index = np.load(chunk.path("read.npy"))
    texts, fates = list(chunk.texts("text", index["size"])), index["fate"].tolist()
    for row, utf8 in enumerate(texts):
        if fates[row] == Fate.KEPT:
            text = utf8.decode()
            fates[row] = judge(text, spec.filter)
            if spec.mask_contacts:
                texts[row] = mask_contacts(text).encode()
    hashes = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, texts)), "<u8")
    index["fate"], index["size"] = fates, list(map(len, texts))
    index["hash"], index["hash_rest"] = hashes[::2], hashes[1::2]
    if spec.mask_contacts:
        with whole_file(chunk.path("masked")) as file:
            file.writelines(texts)
    if spec.dedup == "near":
        keys = np.zeros((minhash.BANDS, len(texts)), np.uint64)
        kept = np.flatnonzero(index["fate"] == Fate.KEPT)
        for first in range(0, len(kept), 1024):
            rows = kept[first : first + 1024]
            keys[:, rows] = minhash.band_keys([minhash.shingles(texts[row]) for row in rows]).T
        save_array(chunk.path("bands.npy"), keys)
    save_array(chunk.path("clean.npy"), index)


def tokenize_shard(shard: Path, documents: Spans, tokenizer_folder: Path, fingerprint: str, dtype: str) -> None:
    """Write each document's ids, with an end token after each."""
    if shard.exists():
        return
    tokenizer = _open_once(tokenizer_folder, fingerprint)
    with whole_file(shard) as file:
        for texts in text_batches(documents):
            file.write(packed(tokenizer, texts, dtype))


def packed(tokenizer: Tokenizer, texts: list[str], dtype: str) -> bytes:
    end = np.array([tokenizer.end_id])
    return (
        np.concatenate([part for ids in tokenizer.encode_documents(texts) for part in (ids, end)])
        .astype(dtype)
        .tobytes()
    )


def text_batches(documents: Iterable[bytes]) -> Iterator[list[str]]:
    batch, filled_bytes = [], 0
    for utf8 in documents:
        batch.append(utf8.decode())
        filled_bytes += len(utf8) + _DOCUMENT_OVERHEAD_BYTES
        if filled_bytes >= _BATCH_BYTES:
            yield batch
            batch, filled_bytes = [], 0
    if batch:
        yield batch


@lru_cache(maxsize=1)
def _open_once(folder: Path, fingerprint: str) -> Tokenizer:
    """A long-lived worker may meet another tokenizer in the same folder, so the fingerprint is part of the key."""
    return Tokenizer.open(str(folder))
