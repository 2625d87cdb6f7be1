"""Mixed precision on a CPU: 16-bit copies for computing, with FP32 masters and FP32 gradient sums."""

import pytest
import torch
from helpers import EXPERTS, gradients, new_learner, take_step, tiny_job, uneven_batch

from forerun.model.stored import StoredParts, write_parts

MOE = {"moe": EXPERTS | {"dense_layers": 1}}
PRECISIONS = pytest.mark.parametrize("precision", ["bf16", "fp16"])


def copies_of(learner):
    return [piece for piece in learner.model.pieces if piece.master is not None]


def assert_copies_are_fresh(learner):
    assert learner.model.head_copy.equal(learner.model.stages[0].head_weight.to(learner.model.compute_dtype))
    assert copies_of(learner)
    for piece in copies_of(learner):
        assert piece.resident.equal(piece.value.to(learner.model.compute_dtype)), piece.weight.name


@PRECISIONS
def test_matrices_have_copies_that_follow_each_update(precision):
    job = tiny_job(MOE, precision=precision, micro_batch=2)
    learner = new_learner(job)
    assert {piece.weight.role for piece in copies_of(learner)} == {"matrix", "experts"}
    assert_copies_are_fresh(learner)
    before = [piece.resident.clone() for piece in copies_of(learner)]
    for step in (1, 2, 3):
        take_step(learner, job, step)
    assert_copies_are_fresh(learner)
    assert not any(piece.resident.equal(old) for piece, old in zip(copies_of(learner), before, strict=True))
    assert all(piece.master.grad is piece.parameter.grad is None for piece in copies_of(learner))


def test_fp32_keeps_no_copies():
    assert not copies_of(new_learner(tiny_job(MOE, precision="fp32")))


@PRECISIONS
def test_gradients_are_summed_in_fp32(precision):
    """A 16-bit sum would drop each of the small gradients."""
    piece = copies_of(new_learner(tiny_job(precision=precision)))[0]
    for size in (1.0, *[2**-13] * 16):
        piece.parameter.backward(torch.full_like(piece.parameter, size))
    assert piece.grad.equal(torch.full(piece.box.size, 1 + 2**-9))


def test_bf16_gradients_are_near_those_of_fp32():
    rounded, exact = (new_learner(tiny_job(precision=precision, micro_batch=2)) for precision in ("bf16", "fp32"))
    for learner in (rounded, exact):
        learner.stepper.forward_backward(uneven_batch(tiny_job()))
    for (name, expected), found in zip(gradients(exact).items(), gradients(rounded).values(), strict=True):
        assert (found - expected).norm() < 0.05 * expected.norm(), name


@pytest.mark.parametrize("saved_precision", ["fp32", "bf16"])
def test_a_checkpoint_holds_the_masters_and_loading_it_refreshes_the_copies(tmp_path, saved_precision):
    job = tiny_job(MOE, precision=saved_precision)
    saved, loaded = new_learner(job), new_learner(tiny_job(MOE, precision="bf16", seed=1))
    take_step(saved, job, 1)
    assert {part.tensor.dtype for part in saved.model.parts().values()} == {torch.float32}
    write_parts(tmp_path / "rank-0.safetensors", saved.parts())
    StoredParts(tmp_path).load(loaded.parts())
    loaded.model.weights_changed()
    assert all(
        ours.value.equal(theirs.value) for ours, theirs in zip(loaded.model.pieces, saved.model.pieces, strict=True)
    )
    assert_copies_are_fresh(loaded)
