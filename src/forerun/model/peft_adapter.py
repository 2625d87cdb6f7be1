"""Write LoRA adapters as the folder that PEFT loads onto the model that the run started from.

Where transformers fuses projections, their adapters become one of a higher rank, with a block-diagonal B.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.arch.parameters import ParameterSpec, parameter_specs
from forerun.core.hub import is_hub_id
from forerun.core.weights_checksum import BLANK_CHECKSUM, write_checksum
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


def _joined(target: _Target, specs: dict[str, ParameterSpec], read: Read) -> tuple[Tensor, Tensor, int]:
    """A and B in PEFT's shapes, and the number of adapters in them."""
    pairs = [[read(name, specs[name].size) for name in _adapter_names(part) if name in specs] for part in target.parts]
    a = torch.cat([pair[0] for pair in pairs if pair], -2)
    b, row, column = a.new_zeros(*a.shape[:-2], sum(part.size[-2] for part in target.parts), a.shape[-2]), 0, 0
    for part, pair in zip(target.parts, pairs, strict=True):
        if pair:
            b[..., row : row + part.size[-2], column : (column := column + pair[1].shape[-1])] = pair[1]
        row += part.size[-2]
    if target.has_experts:
        a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
    return a, b, sum(map(bool, pairs))


def _trained_tables(shape: Shape, base: Path, specs: dict[str, ParameterSpec]) -> dict[str, ParameterSpec]:
    """The trained rows of the embedding and of an untied head, by the name of their module in transformers."""
    tables = {}
    for theirs, ours in tensor_contents(shape, base).items():
        if rows := specs.get(ours[0].removesuffix("weight") + "token_rows"):
            tables[theirs.removesuffix(".weight")] = rows
    return tables


def _base_model_keys(base_name: str) -> dict[str, str | None]:
    """PEFT passes the name to `from_pretrained`, which does not understand HUB_ID@REVISION. A path may hold an @."""
    if is_hub_id(base_name) and not Path(base_name).exists():
        hub_id, _, revision = base_name.partition("@")
        return {"base_model_name_or_path": hub_id, "revision": revision or None}
    return {"base_model_name_or_path": base_name, "revision": None}


def write_adapter(shape: Shape, read: Read, folder: Path, base: Path, base_name: str) -> None:
    """`base` is the folder of the frozen model, and `base_name` its path, hub id or HUB_ID@REVISION."""
    lora, specs = shape.lora, {spec.name: spec for spec in parameter_specs(shape)}
    assert lora is not None
    tensors, ranks, alphas, modules, parameters = dict[str, Tensor](), {}, {}, set[str](), set[str]()
    for target in _targets(shape, base, specs):
        a, b, count = _joined(target, specs, read)
        tensors |= {f"base_model.model.{target.key}.lora_{letter}.weight": one for letter, one in (("A", a), ("B", b))}
        # A short name would also match a vision tower's layers, or the experts beside a dense layer.
        is_ambiguous = shape.moe or not target.name.startswith("model.layers.")
        name = target.name if is_ambiguous else target.name.rpartition(".")[2]
        (parameters if target.has_experts else modules).add(name)
        rank = len(a) // (target.parts[0].size[0] if target.has_experts else 1)
        if rank != lora.rank or count > 1:
            ranks[name], alphas[name] = rank, count * lora.alpha
    tables = _trained_tables(shape, base, specs)
    for module, rows in tables.items():
        # Despite its name, the tensor holds the rows themselves.
        tensors[f"base_model.model.{module}.token_adapter.trainable_tokens_delta"] = read(rows.name, rows.size)
    path, sizes = folder / "adapter_model.safetensors", {name: tuple(one.shape) for name, one in tensors.items()}
    write_checksum(path, write_safetensors(path, sizes, tensors.values(), **BLANK_CHECKSUM))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **_base_model_keys(base_name),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(modules),
        "rank_pattern": ranks,
        "alpha_pattern": alphas,
    } | ({"target_parameters": sorted(parameters)} if parameters else {})
    if tables:
        config["trainable_token_indices"] = dict.fromkeys(tables, lora.token_ids)
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
