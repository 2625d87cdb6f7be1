"""The initial model's log-probability of each reply, which DPO needs in place of a second model.

Scores are keyed by the sequence's content, so they hold for any layout, packing or data order. The file is a cache:
whatever it lacks is scored from the initial weights before training starts or resumes.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from forerun.core.files import whole_file
from forerun.data import IGNORED_TARGET
from forerun.model.scoring import Tokens
from forerun.runs.events import TrainEvent
from forerun.train.objectives.base import TrainingStart
from forerun.train.scoring import TokenSequence

FORMAT_VERSION = 1
_SAVE_EVERY_SECONDS = 60


def split_rows(inputs: Tokens, targets: Tokens) -> Iterator[tuple[int, TokenSequence]]:
    """Each conversation in a packed row, up to its last target, with the column at which it starts."""
    ends, trained = np.flatnonzero(targets == IGNORED_TARGET), np.flatnonzero(targets >= 0)
    numbers = np.searchsorted(ends, trained)
    for number, last in dict(zip(numbers.tolist(), trained.tolist(), strict=True)).items():
        first = int(ends[number - 1]) + 1 if number else 0
        yield first, (inputs[first : last + 1], targets[first : last + 1])


def _key(sequence: TokenSequence) -> int:
    inputs, targets = sequence
    tokens = np.stack((inputs, np.maximum(targets, -1)), 1)[: np.flatnonzero(targets >= 0)[-1] + 1]
    return xxhash.xxh3_64_intdigest(tokens.astype("<i8").tobytes())


def _checksum(tensors: Iterable[Tokens]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(tensor.tobytes() for tensor in tensors))


class ReferenceScores:
    def __init__(self, path: Path, model_fingerprint: str) -> None:
        self._path, self._metadata = path, {"format_version": str(FORMAT_VERSION), "model": model_fingerprint}
        self._scores: dict[int, float] = {}
        with suppress(OSError, SafetensorError), safe_open(path, framework="np") as file:
            keys, scores = file.get_tensor("keys"), file.get_tensor("log_probs")
            if file.metadata() == self._metadata | {"xxh3_128": _checksum((keys, scores))}:
                self._scores = dict(zip(keys.tolist(), scores.tolist(), strict=True))

    def of(self, sequence: TokenSequence) -> float:
        return self._scores[_key(sequence)]

    @classmethod
    def of_run(cls, start: TrainingStart, writes: bool) -> "ReferenceScores":
        """Score whatever the run will read and has not been scored."""
        reference, rows_done = cls(start.run.reference_file, start.model_fingerprint), 0
        unsaved = reference._add(start.validation_pairs, start)
        began = saved_at = time.monotonic()
        for inputs, targets in start.rows:
            start.emit(TrainEvent(stage=("Scoring the reference model", rows_done, start.row_count)))
            rows = zip(inputs, targets, strict=True)
            unsaved |= reference._add([sequence for row in rows for _, sequence in split_rows(*row)], start)
            rows_done += len(inputs)
            if writes and unsaved and time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
                reference._save()
                saved_at, unsaved = time.monotonic(), False
        if writes and unsaved:
            reference._save()
        seconds = time.monotonic() - began
        start.emit(TrainEvent(phase_seconds={"reference": seconds, "start_up": -seconds}))  # which it falls within
        return reference

    def _add(self, sequences: Iterable[TokenSequence], start: TrainingStart) -> bool:
        """Returns whether any was new."""
        new = {key: sequence for sequence in sequences if (key := _key(sequence)) not in self._scores}
        if new:
            self._scores |= zip(new, start.initial_log_probs(list(new.values())).tolist(), strict=True)
        return bool(new)

    def _save(self) -> None:
        tensors = {"keys": np.fromiter(self._scores, np.uint64), "log_probs": np.fromiter(self._scores.values(), float)}
        with whole_file(self._path) as file:
            file.write(save(tensors, self._metadata | {"xxh3_128": _checksum(tensors.values())}))
