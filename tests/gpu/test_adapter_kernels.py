"""The GPU's form of the LoRA products, against the CPU's own in FP32. A CPU takes the GPU's form in FP16."""

import pytest
import torch
from helpers import CPU, gradients, new_train_state, tiny_job, uneven_batch

MODEL = {"hidden": 128, "heads": 2, "kv_heads": 1, "ffn_hidden": 256, "vocab": 512}


def adapter_gradients(lora, device, precision):
    job = tiny_job(MODEL, lora=lora, precision=precision, compile=False)
    train_state = new_train_state(job, device)
    for part in train_state.model.parts().values():
        part.tensor.copy_(0.05 * torch.randn(part.tensor.shape, generator=torch.Generator().manual_seed(0)))
    train_state.model.weights_changed()
    batch = uneven_batch(job).map(lambda field: field.to(device))
    sums = train_state.stepper.forward_backward(batch)
    found = gradients(train_state)
    loss_scale = train_state.updater.update(0.0, batch, sums).scalars["loss_scale"]
    return {name: (grad / loss_scale).cpu() for name, grad in found.items()}


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_gradients_agree_where_only_some_projections_have_adapters(quantize):
    lora = {"quantize": quantize, "targets": ["q_proj", "v_proj", "up_proj", "down_proj"]}
    device, precision = (torch.device("cuda"), "bf16") if torch.cuda.is_available() else (CPU, "fp16")
    found = adapter_gradients(lora, device, precision)
    for name, expected in adapter_gradients(lora, CPU, "fp32").items():
        assert (found[name] - expected).norm() < 0.05 * expected.norm(), name


@pytest.mark.slow
def test_a_quantized_block_compiles_as_one_graph():
    train_state = new_train_state(job := tiny_job(MODEL, lora={"quantize": "int8"}, precision="fp16"))
    graphs = []
    block = train_state.model.stages[0].layers["0"]
    block.forward = torch.compile(block.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    train_state.stepper.forward_backward(uneven_batch(job))
    assert len(graphs) == 1
