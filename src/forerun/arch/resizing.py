"""Give a published design another number of layers, with each of its kinds of layer where there is room."""

from typing import TypeVar

from forerun.job.load import Table

Kind = TypeVar("Kind")


def shortest_pattern(kinds: list[Kind]) -> list[Kind]:
    """The start of the list that gives all of it when repeated."""
    period = next(period for period in range(1, len(kinds) + 1) if kinds[period:] == kinds[: len(kinds) - period])
    return kinds[:period]


def set_layers(keys: Table, layers: int) -> None:
    """`keys` are those of `[model]`, and have `layers`. They are changed in place."""
    if "global_head_dim" in keys:
        _end_with_global_layer(keys, layers)
    for key in keys.keys() & {"global_layers", "nope_layers"}:
        keys[key] = [layer for layer in keys[key] if layer < layers]
    if "shared_kv_layers" in keys:
        _keep_share_of_shared_kv(keys, layers)
    if keys.get("moe", {}).get("dense_layers"):
        keys["moe"]["dense_layers"] = min(keys["moe"]["dense_layers"], layers - 1)
    _keep_attention(keys, layers)
    keys["layers"] = layers


def _end_with_global_layer(keys: Table, layers: int) -> None:
    """Gemma 4's class demands it."""
    period = keys.get("global_every")
    if period and layers % period:
        del keys["global_every"]
        keys["global_layers"] = range(period - 1, layers, period)
    if keys.get("window") and "global_layers" in keys:
        keys["global_layers"] = sorted({*keys["global_layers"], layers - 1})


def _keep_share_of_shared_kv(keys: Table, layers: int) -> None:
    """The layers up to the first global one keep their own keys and values, since the others have none to reuse."""
    min_lending_layers = keys.get("global_every") or min(keys.get("global_layers") or [0]) + 1
    keys["shared_kv_layers"] = min(keys["shared_kv_layers"] * layers // keys["layers"], layers - min_lending_layers)
    if keys["shared_kv_layers"] < 1:
        del keys["shared_kv_layers"]
        keys.pop("shared_kv_ffn_hidden", None)


def _keep_attention(keys: Table, layers: int) -> None:
    """A hybrid that would be cut before its first attention layer ends with one."""
    mixers = list(keys.get("mixers", ()))
    if layers > 1 and "attention" in mixers[layers:] and not {"attention", "none"} & set(mixers[:layers]):
        keys["mixers"] = [*mixers[: layers - 1], "attention"]
