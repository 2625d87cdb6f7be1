"""The numerics of the paths that have not yet run on a GPU. `make gpu` runs these first, side by side.

Without a GPU they run uncompiled on the CPU, which checks the tests themselves and their tolerances.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
import torch
from helpers import CPU, gradients, made_up_documents, metrics_of, new_train_state, tiny_job, uneven_batch

from forerun import workflow
from forerun.parallel.rounding import StochasticRounding
from forerun.train.device import find_machine

MACHINE = find_machine()
ON_GPU = MACHINE.kind == "cuda"
DEVICE = torch.device(MACHINE.kind)
HALF = "bf16" if MACHINE.fast_bf16 or not ON_GPU else "fp16"
NEEDS_BF16 = pytest.mark.skipif(HALF != "bf16", reason="needs BF16 units")
NEEDS_FP8 = pytest.mark.skipif(ON_GPU and not MACHINE.has_fp8, reason="needs FP8 units")
MODEL = {"layers": 2, "hidden": 128, "heads": 2, "kv_heads": 1, "ffn_hidden": 256, "vocab": 512}
# Not a whole number of flex attention's blocks, and long enough for a T4 to attend by document.
BATCH = {"seq_len": 320, "global_batch": 4, "micro_batch": 2}
RUN = BATCH | {"steps": 12, "warmup_steps": 2, "lr": 3e-3, "lr_schedule": "constant"}

pytestmark = [pytest.mark.usefixtures("no_plots"), pytest.mark.slow]


@pytest.fixture(autouse=True)
def fresh_compiler():
    """After a few shapes, torch would stop compiling a block and run it eagerly."""
    torch.compiler.reset()


def loss_and_gradients(device, layout, lora, **train):
    """Of two micro-batches with short documents, in which most tokens have no target."""
    job = tiny_job(MODEL, layout, lora, **BATCH, **train)
    train_state = new_train_state(job, device)
    with torch.no_grad():
        for name, part in train_state.model.parts().items():
            if name.endswith("lora_B"):
                part.tensor.copy_(0.05 * torch.randn(part.tensor.shape, generator=torch.Generator().manual_seed(0)))
    train_state.model.weights_changed()
    batch = uneven_batch(job).map(lambda field: field.to(device))
    sums = train_state.stepper.forward_backward(batch)
    found = gradients(train_state)
    loss_scale = train_state.updater.update(0.0, batch, sums).scalars["loss_scale"].item()
    return sums.metrics["loss"].item(), {name: (grad.float() / loss_scale).cpu() for name, grad in found.items()}


def assert_agrees_with_fp32_on_the_cpu(tolerance, layout=None, lora=None, **train):
    loss, found = loss_and_gradients(DEVICE, layout, lora, **{"precision": HALF} | train)
    expected_loss, expected = loss_and_gradients(CPU, {}, lora, precision="fp32")
    assert loss == pytest.approx(expected_loss, rel=5e-3)
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() < tolerance * gradient.norm(), name


@NEEDS_FP8
def test_lora_with_fp8_products():
    assert_agrees_with_fp32_on_the_cpu(0.25, lora={}, precision="fp8", fp8_emulate=not ON_GPU)


def test_lora_with_int8_products():
    assert_agrees_with_fp32_on_the_cpu(0.12, lora={}, precision="int8", float_precision=HALF)


def test_lora_with_recomputed_norms_and_no_logits_for_prompts():
    assert_agrees_with_fp32_on_the_cpu(0.06, lora={})


@NEEDS_BF16
def test_16_bit_gradient_sums_with_recomputed_norms(monkeypatch):
    monkeypatch.setattr("forerun.arch.activations._MIN_WIDTH_TO_RECOMPUTE_POINTWISE", MODEL["hidden"])
    assert_agrees_with_fp32_on_the_cpu(0.06, state_dtype="bf16", optimizer="adamw")


def test_feed_forward_layers_in_slices_with_offloaded_inputs(monkeypatch):
    monkeypatch.setattr("forerun.arch.activations.MAX_SLICE_VALUES", 160 * MODEL["ffn_hidden"])
    assert_agrees_with_fp32_on_the_cpu(0.06, layout={"recompute": "full", "offload": "all"}, lora={"quantize": "nf4"})


@NEEDS_BF16
def test_stochastic_rounding_draws_the_bits_of_the_cpu_and_keeps_the_mean():
    param = new_train_state(tiny_job(MODEL)).model.params[0]
    values = torch.full((2**16 + 3,), 1 + 2**-10)  # an eighth of the way to the next BF16 value
    results = []
    for device in (CPU, DEVICE):
        rounding = StochasticRounding(0, torch.tensor(7, device=device), compiled=device.type == "cuda")
        target = torch.empty(len(values), dtype=torch.bfloat16, device=device)
        rounding.copy_(target, values.to(device), param, "test")
        results.append(target.cpu())
    assert torch.equal(*results)
    assert (results[1] > 1).float().mean().item() == pytest.approx(1 / 8, abs=0.005)


def losses_in(run):
    return [step["loss"] for step in metrics_of(Path(run))]


def trained(out, sections, **train):
    job = {"data": {"sources": ["text.jsonl"]}, "model": MODEL, "layout": {"dp": 1}} | sections
    workflow.train(job | {"train": RUN | train}, out)
    return losses_in(out)


@NEEDS_BF16
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_16_bit_state_follows_fp32_state_through_resuming_and_offload(job, optimizer):
    train = {"precision": "bf16", "optimizer": optimizer, "state_dtype": "bf16"}
    expected = trained("fp32", {}, **train | {"state_dtype": "fp32"})
    straight = trained("straight", {}, **train)
    assert straight == pytest.approx(expected, rel=0.01)
    assert straight[-1] < 0.9 * straight[0]
    trained("resumed", {}, **train, steps=6)
    assert trained("resumed", {}, **train) == pytest.approx(straight, rel=1e-3)
    offloaded = trained("offloaded", {"layout": {"dp": 1, "offload": "optimizer"}}, **train)
    assert offloaded == pytest.approx(straight, rel=0.01)


def fine_tuning_on(records):
    Path("records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    trained("base", {}, steps=2, warmup_steps=1, compile=False, optimizer="adamw")
    return {"model": {"weights": "base/model"}, "data": {"sources": ["records.jsonl"]}, "lora": {}}


def chats(system_prompt=None):
    """Their replies are a very uneven share of their tokens."""
    chooser = random.Random(0)
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    for text in made_up_documents(200, seed=1):
        cut = int(len(text) * chooser.choice([0.05, 0.9]))
        turns = [{"role": "user", "content": text[:cut]}, {"role": "assistant", "content": text[cut:]}]
        yield {"messages": system + turns}


def test_graphs_replay_steps_with_different_numbers_of_targets(job):
    sections = fine_tuning_on(chats())
    batch = {"global_batch": 1, "micro_batch": 1, "steps": 24}
    launched = trained("launched", sections, cuda_graphs=False, **batch)
    assert trained("replayed", sections, **batch) == pytest.approx(launched, rel=5e-3)


def train_in_new_process(job, out, **environment):
    Path("job.toml").write_text(tomli_w.dumps(job))
    command = [sys.executable, "-m", "forerun", "train", "job.toml", "--out", out]
    subprocess.run(command, check=True, env=os.environ | environment)


def pairs():
    texts = made_up_documents(200, seed=1)
    for prompt, reply in zip(texts[::2], texts[1::2], strict=True):
        yield {"prompt": prompt[:150], "chosen": " " + reply[:40], "rejected": " " + reply[-30:]}


@pytest.mark.parametrize("kind", ["system prompt", "pairs"])
def test_texts_with_a_common_prefix_have_the_losses_of_the_cpu(job, kind):
    sections = fine_tuning_on(pairs() if kind == "pairs" else chats(system_prompt=made_up_documents(1, seed=2)[0]))
    on_cpu = sections | {"train": RUN | {"steps": 4, "precision": "fp32"}}
    train_in_new_process(on_cpu, "cpu", CUDA_VISIBLE_DEVICES="")
    found = trained("device", sections, steps=4, precision=HALF)
    assert found == pytest.approx(losses_in("cpu"), rel=0.01, abs=0.02)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_second_process_compiles_no_kernel_and_has_the_same_losses(job, monkeypatch):
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(variable, raising=False)
    sections = {"data": {"sources": ["text.jsonl"]}, "model": MODEL, "layout": {"dp": 1}}
    sections["train"] = RUN | {"optimizer": "adamw"}
    kernels = []
    for out in ("cold", "cached"):
        train_in_new_process(sections, out, XDG_CACHE_HOME=str(Path("cache").resolve()))
        kernels.append({path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.ttir")})
    assert kernels[0]
    assert kernels[1] == kernels[0]
    assert losses_in("cached") == pytest.approx(losses_in("cold"), rel=1e-3)
