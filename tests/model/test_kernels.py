"""Each hand-tuned operation, and the form that GPUs compile, against autograd on a formula in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from forerun.model.kernels import cross_entropy, expert_loop, experts, matmul, pointwise

BOTH_FORMS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture(autouse=True, params=[False, True], ids=["mkl", "onednn"], scope="module")
def library(request):
    if request.param and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "ONEDNN_IS_FASTER", request.param)
        patch.setattr(expert_loop, "ONEDNN_IS_FASTER", request.param)
        patch.setattr(matmul, "_ONEDNN_MIN_WORK", 1)
        yield


def assert_agrees(ours, reference, sizes, dtype=torch.float32):
    """In value and in every input's gradient. The first input has the compute precision, the rest are masters."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(size, generator=generator).to(dtype).float() for size in sizes]
    inputs[0] = inputs[0].to(dtype)
    results = []
    for function, leaves in ((ours, inputs), (reference, [x.double() for x in inputs])):
        value = function(*(leaf.requires_grad_() for leaf in leaves))
        direction = torch.randn(value.shape, generator=torch.Generator().manual_seed(1)).to(value.dtype)
        results.append([value, *torch.autograd.grad(value, leaves, direction)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= (1e-5 if dtype == torch.float32 else 2e-2) * expected.norm()


@BOTH_FORMS
def test_linear(dtype):
    assert_agrees(matmul.linear, F.linear, [(3, 50, 40), (72, 40), (72,)], dtype)


@BOTH_FORMS
def test_rms_norm(dtype):
    def reference(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight

    assert_agrees(lambda x, weight: pointwise.rms_norm(x, weight, 0.1), reference, [(2, 5, 3, 12), (12,)], dtype)


@BOTH_FORMS
def test_rotate(dtype):
    angles = torch.arange(20.0).view(1, 5, 1, 4)

    def reference(x):
        turned = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(()), angles)
        return torch.cat((turned.real, turned.imag), -1)

    cos, sin = angles.cos().repeat(1, 1, 1, 2), angles.sin()
    assert_agrees(lambda x: pointwise.rotate(x, cos, sin), reference, [(2, 5, 3, 8)], dtype)


def test_swiglu():
    assert_agrees(pointwise.swiglu, lambda gate, up: gate * gate.sigmoid() * up, [(7, 9), (7, 9)])


@BOTH_FORMS
def test_head_loss_over_several_chunks_with_padding(dtype):
    targets = torch.randint(5000, (1100,), generator=torch.Generator().manual_seed(0))
    targets[::3] = -100
    assert_agrees(
        lambda hidden, weight: cross_entropy.head_loss(hidden, weight / 4, targets),
        lambda hidden, weight: F.cross_entropy(hidden @ weight.T / 4, targets, reduction="sum"),
        [(1100, 16), (5000, 16)],
        dtype,
    )


def test_a_hopeless_target_has_its_true_loss():
    losses, _ = cross_entropy.softmax_loss(torch.tensor([[300.0, 0.0]]), torch.tensor([1]))
    assert losses.item() == 300


@BOTH_FORMS
@given(tokens=st.integers(1, 70), top_k=st.integers(1, 3), unused=st.integers(0, 2), inner=st.sampled_from([8, 13]))
def test_experts_drop_no_token_whatever_their_load(dtype, tokens, top_k, unused, inner):
    chosen = (
        torch.rand(tokens, 5 - unused, generator=torch.Generator().manual_seed(tokens)).topk(top_k).indices + unused
    )

    def ours(x, weights, *matrices):
        routes, counts = experts.sort_by_expert(chosen), chosen.flatten().bincount(minlength=5)
        y = experts.run_experts(experts.dispatch(x, routes), weights.flatten()[routes.choices_r], counts, *matrices)
        return experts.combine(y, routes)

    def reference(x, weights, gate, up, down):
        inner = F.silu(torch.einsum("nd,nkid->nki", x, gate[chosen])) * torch.einsum("nd,nkid->nki", x, up[chosen])
        return torch.einsum("nk,nki,nkdi->nd", weights, inner, down[chosen])

    assert_agrees(
        ours, reference, [(tokens, 16), (tokens, top_k), (5, inner, 16), (5, inner, 16), (5, 16, inner)], dtype
    )
