"""Start a run's adapters from an earlier adapter, so that its first step computes what that one does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.arch.families.checkpoint_layout import Size
from forerun.arch.parameters import trained_sizes
from forerun.arch.peft_layout import Changes
from forerun.core.errors import InputError
from forerun.job.lora_spec import LoraSpec
from forerun.job.shape import Shape
from forerun.model.lora import Read
from forerun.model.peft_merge import AdaptedWeights
from forerun.model.tensor_files import Parts


def as_trained_tensors(weights: AdaptedWeights, lora: LoraSpec) -> Read:
    """A PEFT adapter as the tensors that a run with these settings trains. What it lacks is zero in A and in B."""

    def read(name: str, size: Size) -> Tensor:
        module, _, kind = name.rpartition(".")
        weight_name = f"{module}.weight"
        if kind == "token_rows":
            return weights.whole(weight_name, (weights.layout.shape.vocab, size[1]))[list(lora.token_ids or ())]
        factor = torch.zeros(size)
        rank = size[-2] if kind == "lora_A" else size[-1]
        for place, update in weights.layout.changes.get(weight_name, Changes()).low_rank:
            a, b = weights.factors(weight_name, place, update)
            is_used_r = a.any(-1).reshape(-1, update.rank).any(0) & b.any(-2).reshape(-1, update.rank).any(0)
            used = int(is_used_r.sum())
            if used > rank:
                raise InputError(f"{weights.layout.weights_file} is damaged: {update.key_a} exceeds its stated rank.")
            own = factor if place is None or place.expert is None else factor[place.expert]
            if kind == "lora_A":
                own[..., :used, :] = a[..., is_used_r, :]
            else:
                own[..., :used] = b[..., is_used_r] * (update.scale * rank / lora.alpha)
        return factor

    return read


@torch.no_grad()
def load_earlier_adapter(parts: Parts, shape: Shape, earlier: Shape, read_earlier: Read) -> None:
    """`parts` hold new adapters. Ranks, modules and token rows that the earlier one lacks keep those values."""
    assert shape.lora is not None
    assert earlier.lora is not None
    sizes = trained_sizes(shape)
    earlier_sizes = trained_sizes(earlier)
    for name in parts.keys() & earlier_sizes.keys():
        tensor, box = parts[name]
        stored = read_earlier(name, earlier_sizes[name])
        if name.endswith(".lora_A"):
            values = F.pad(stored, (0, 0, 0, sizes[name][-2] - stored.shape[-2]))
            is_given = values.any(-1, keepdim=True)  # with zeros in both factors, a rank would never learn
        elif name.endswith(".lora_B"):
            scale_ratio = (earlier.lora.alpha / stored.shape[-1]) / (shape.lora.alpha / sizes[name][-1])
            values = F.pad(stored * scale_ratio, (0, sizes[name][-1] - stored.shape[-1]))
            is_given = torch.tensor(True)
        else:
            is_given = torch.isin(torch.tensor(shape.lora.token_ids), torch.tensor(earlier.lora.token_ids))[:, None]
            values = torch.zeros(sizes[name]).masked_scatter(is_given, stored)
        is_given = is_given.expand_as(values)[box.slices].to(tensor.device)
        tensor.copy_(torch.where(is_given, values[box.slices].to(tensor), tensor))
