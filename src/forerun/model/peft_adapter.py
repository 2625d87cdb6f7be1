"""Write LoRA adapters as the folder that PEFT loads onto the model that the run started from.

Where transformers fuses projections, their adapters become one of a higher rank, with a block-diagonal B. All are
then padded to the highest rank, since vLLM and llama.cpp read neither `rank_pattern` nor `alpha_pattern`.
"""

import json
import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.arch.parameters import ParameterSpec, parameter_specs
from forerun.core.hub import ADAPTER_CONFIG, is_on_hub
from forerun.core.weights_checksum import BLANK_CHECKSUM, write_checksum
from forerun.job.lora_spec import LoraSpec
from forerun.job.shape import Shape
from forerun.model.hf import tensor_contents
from forerun.model.lora import Read
from forerun.model.tensor_files import write_safetensors


class _Target(NamedTuple):
    name: str  # of a module, or of a parameter that stacks experts
    key: str  # in PEFT's file
    parts: list[ParameterSpec]  # Forerun's weights in it, in the order of its rows

    @property
    def has_experts(self) -> bool:
        return self.parts[0].role == "experts"


def _adapter_names(weight: ParameterSpec) -> tuple[str, str]:
    module = weight.name.removesuffix(".weight")
    return f"{module}.lora_A", f"{module}.lora_B"


def _targets(shape: Shape, base: Path, specs: dict[str, ParameterSpec]) -> Iterator[_Target]:
    def is_adapted(names: list[str]) -> bool:
        return any(
            name in specs and specs[name].is_matrix and _adapter_names(specs[name])[0] in specs for name in names
        )

    for theirs, ours in tensor_contents(shape, base).items():
        if is_adapted(ours) and specs[ours[0]].role != "experts":
            yield _Target(module := theirs.removesuffix(".weight"), module, [specs[name] for name in ours])
    for layer in (layer for layer in range(shape.layers) if shape.moe_of(layer)):
        module = f"layers.{layer}.mlp.experts"
        gate, up, down = (f"{module}.{name}_proj.weight" for name in ("gate", "up", "down"))
        stacks = [
            (name, ours) for name, ours in (("gate_up_proj", [gate, up]), ("down_proj", [down])) if is_adapted(ours)
        ]
        # PEFT wraps the module once for each parameter, so the first ends up innermost.
        for depth, (name, ours) in enumerate(reversed(stacks)):
            yield _Target(
                f"model.{module}.{name}", f"model.{module}" + ".base_layer" * depth, [specs[one] for one in ours]
            )


def _joined_rank(target: _Target, specs: dict[str, ParameterSpec]) -> int:
    names = (_adapter_names(part)[0] for part in target.parts)
    return sum(specs[name].size[-2] for name in names if name in specs)


def _joined_sizes(target: _Target, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """Of A and B in PEFT's file, which has the ranks of all the experts side by side."""
    *experts, _, inputs = target.parts[0].size
    outputs = sum(part.size[-2] for part in target.parts)
    return (math.prod(experts) * rank, inputs), (outputs, math.prod(experts) * rank)


def _joined(
    target: _Target, specs: dict[str, ParameterSpec], read: Read, lora: LoraSpec, rank: int
) -> tuple[Tensor, Tensor]:
    """A and B, padded with zeros to `rank`, for a scale of `lora.alpha / lora.rank`."""
    *experts, _, inputs = target.parts[0].size
    a = torch.zeros(*experts, rank, inputs)
    b = torch.zeros(*experts, sum(part.size[-2] for part in target.parts), rank)
    first_rank = 0
    for part, rows_of_b in zip(target.parts, b.split([part.size[-2] for part in target.parts], -2), strict=True):
        name_a, name_b = _adapter_names(part)
        if name_a in specs:
            own_rank = specs[name_a].size[-2]
            ranks = slice(first_rank, first_rank + own_rank)
            a[..., ranks, :] = read(name_a, specs[name_a].size)
            rows_of_b[..., ranks] = read(name_b, specs[name_b].size) * (lora.rank / own_rank)
            first_rank += own_rank
    if target.has_experts:
        return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
    return a, b


def _target_keys(shape: Shape, targets: list[_Target]) -> dict[str, list[str]]:
    modules = set[str]()
    parameters = set[str]()
    for target in targets:
        # A short name would also match a vision tower's layers, or the experts beside a dense layer.
        is_ambiguous = shape.moe or not target.name.startswith("model.layers.")
        name = target.name if is_ambiguous else target.name.rpartition(".")[2]
        (parameters if target.has_experts else modules).add(name)
    return {"target_modules": sorted(modules)} | ({"target_parameters": sorted(parameters)} if parameters else {})


def _trained_tables(shape: Shape, base: Path, specs: dict[str, ParameterSpec]) -> dict[str, ParameterSpec]:
    """The trained rows of the embedding and of an untied head, by the name of their module in transformers."""
    tables = {}
    for theirs, ours in tensor_contents(shape, base).items():
        if rows := specs.get(ours[0].removesuffix("weight") + "token_rows"):
            tables[theirs.removesuffix(".weight")] = rows
    return tables


def _base_model_keys(base_name: str) -> dict[str, str | None]:
    """PEFT passes the name to `from_pretrained`, which does not understand HUB_ID@REVISION. A path may hold an @."""
    if is_on_hub(base_name):
        hub_id, _, revision = base_name.partition("@")
        return {"base_model_name_or_path": hub_id, "revision": revision or None}
    return {"base_model_name_or_path": base_name, "revision": None}


def write_adapter(shape: Shape, read: Read, folder: Path, base: Path, base_name: str) -> None:
    """`base` is the folder of the frozen model, and `base_name` its path, hub id or HUB_ID@REVISION."""
    lora = shape.lora
    assert lora is not None
    specs = {spec.name: spec for spec in parameter_specs(shape)}
    targets = list(_targets(shape, base, specs))
    tables = _trained_tables(shape, base, specs)
    rank = max(_joined_rank(target, specs) for target in targets)

    sizes: dict[str, tuple[int, ...]] = {}
    for target in targets:
        for letter, size in zip("AB", _joined_sizes(target, rank), strict=True):
            sizes[f"base_model.model.{target.key}.lora_{letter}.weight"] = size
    for module, rows in tables.items():
        # Despite its name, the tensor holds the rows themselves.
        sizes[f"base_model.model.{module}.token_adapter.trainable_tokens_delta"] = rows.size
    tensors = chain(
        (factor for target in targets for factor in _joined(target, specs, read, lora, rank)),
        (read(rows.name, rows.size) for rows in tables.values()),
    )
    path = folder / "adapter_model.safetensors"
    write_checksum(path, write_safetensors(path, sizes, tensors, **BLANK_CHECKSUM))

    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **_base_model_keys(base_name),
        "r": rank,
        "lora_alpha": lora.alpha * rank / lora.rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        **_target_keys(shape, targets),
        "rank_pattern": {},
        "alpha_pattern": {},
    }
    if tables:
        config["trainable_token_indices"] = dict.fromkeys(tables, lora.token_ids)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
