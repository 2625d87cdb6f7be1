"""Size an SFT run. Conversations are never split."""

from dataclasses import replace
from typing import Any

from forerun.data import PreparedDataset, SequenceSampler
from forerun.job.schema import Job
from forerun.plan.resolve.defaults import DatasetSize
from forerun.plan.resolve.fine_tuning import with_objective_for

_SHORTEST_ROW, _LONGEST_CHOSEN_ROW = 128, 4096


def sized_for_chat(job: Job, prepared: PreparedDataset) -> tuple[Job, DatasetSize]:
    """A sequence holds the longest conversation if possible. An epoch is all sequences, including padding."""
    job = with_objective_for(job, prepared.is_preference)
    longest = int(prepared.sequence_lengths().max())
    # A pair is twice as long as a conversation, so rounding it up to a power of two would cost more memory.
    rounded = (
        _SHORTEST_ROW * -(-longest // _SHORTEST_ROW) if prepared.is_preference else 1 << (longest - 1).bit_length()
    )
    holds_longest = max(_SHORTEST_ROW, rounded)
    seq_len = job.train.seq_len or min(holds_longest, job.model.context or _LONGEST_CHOSEN_ROW, _LONGEST_CHOSEN_ROW)
    job = job.model_copy(update={"train": job.train.model_copy(update={"seq_len": seq_len})})
    return job, replace(
        DatasetSize.of(prepared), train_tokens=SequenceSampler(prepared, seq_len, 0).sequences_per_epoch * seq_len
    )


def sized_for(job: Job, prepared: PreparedDataset) -> tuple[Job, DatasetSize]:
    return (
        sized_for_chat(job, prepared)
        if prepared.is_chat
        else (with_objective_for(job, False), DatasetSize.of(prepared))
    )


def chat_figures(prepared: PreparedDataset, seq_len: int) -> dict[str, Any]:
    lengths, accounting = prepared.sequence_lengths(), prepared.manifest["accounting"]
    return {
        "conversations": accounting["train_conversations"],
        "sequences": len(lengths),
        "too_long": int((lengths > seq_len).sum()),
        "longest_tokens": int(lengths.max()),
        "assistant_share": accounting["assistant_tokens"] / int(lengths.sum()),
    }
