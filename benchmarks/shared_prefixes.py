"""Default LoRA jobs on SmolLM2-135M-Instruct in which a shared prefix is half of the tokens."""

import statistics

from benchmarks.adapters import MODEL, Table, alone, train_in_forerun
from benchmarks.chats import docstring_chats
from benchmarks.targets import Result
from forerun.data import Tokenizer

_CHATS, _PAIRS, _HELD_OUT, _ROUNDS = 24, 12, 2, 3


def _compare(work: str, records: list[Table]) -> list[Result]:
    training, held_out = records[_HELD_OUT:], records[:_HELD_OUT]
    rounds = [
        [alone(train_in_forerun, training, held_out, {}, train) for train in ({}, {"share_prefixes": False})]
        for _ in range(_ROUNDS)
    ]
    ratios = sorted(copies.seconds / shared.seconds for shared, copies in rounds)
    shared, copies = (run.summary for run in rounds[0])
    filled = copies["tokens"] / rounds[0][1].padded_tokens
    speed = (
        f"rounds from {ratios[0]:.2f} to {ratios[-1]:.2f}; replies are {copies['chat']['assistant_share']:.0%} of the "
        f"tokens, and without sharing {1 - filled:.0%} of a batch is padding"
    )
    losses = f"{shared['val_loss']:.4f} against {copies['val_loss']:.4f}"
    difference_percent = 100 * abs(shared["val_loss"] / copies["val_loss"] - 1)
    return [
        Result(f"{work}: tokens/s against computing each copy", statistics.median(ratios), 1.3, detail=speed),
        Result(f"{work}: percent difference in validation loss", difference_percent, 0.5, at_most=True, detail=losses),
    ]


def shared_prefixes() -> list[Result]:
    """The system prompt is as long as the rest of a chat, and a pair's prompt as long as each reply, on average."""
    tokenizer = Tokenizer.open(MODEL)
    texts = [" ".join(message["content"] for message in chat) for chat in docstring_chats(_CHATS + 3 * _PAIRS + 12)]
    passages = [tokenizer.encode_prompt(text) for text in texts]

    chats = docstring_chats(_CHATS + _HELD_OUT)
    chat_tokens = round(statistics.fmean(map(len, passages[: len(chats)])))
    instructions = tokenizer.decode([token for passage in passages[len(chats) :] for token in passage][:chat_tokens])
    system = {"role": "system", "content": instructions}
    conversations = [{"prompt": [system, question], "completion": [answer]} for question, answer in chats]

    pairs = [
        {
            "prompt": [{"role": "user", "content": prompt}],
            "chosen": [{"role": "assistant", "content": chosen}],
            "rejected": [{"role": "assistant", "content": rejected}],
        }
        for prompt, chosen, rejected in zip(texts[::3], texts[1::3], texts[2::3], strict=True)
    ]
    return [*_compare("Chats with a system prompt", conversations), *_compare("DPO", pairs[: _PAIRS + _HELD_OUT])]
