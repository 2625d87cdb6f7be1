"""Estimate a step's time on an H100 from the kernels that it launches. Nothing here is a measurement.

Each kernel costs the longer of its arithmetic and its memory traffic, at assumed rates, plus a fixed gap.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MEMORY_BYTES_PER_S = 2.8e12
MATMUL_FLOPS_PER_S = {1: 1250e12, 2: 700e12, 4: 40e12}  # by the bytes of a value
GROUPED_MATMUL_FLOPS_PER_S = 580e12
ATTENTION_FLOPS_PER_S = 330e12
KERNEL_GAP_SECONDS = 2e-6
# Of the causal blocks, the share that flex attention computes when documents have about 1,000 tokens.
UNMASKED_BLOCK_SHARE = 0.62
# In forward passes. Flex attention makes the scores once more than flash attention does.
FLASH_BACKWARD_PASSES, FLEX_BACKWARD_PASSES = 2.5, 3.5

_FIRST_MATMUL_OPERAND = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}


def _device_bytes(values: Any) -> int:
    """A broadcast tensor counts as its storage."""
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_cuda)
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


class Roofline(TorchDispatchMode):
    """`seconds` is keyed by the kind of work and the kernel's name."""

    def __init__(self, seq_len: int, launches: Callable[[], int]) -> None:
        super().__init__()
        self.seconds: Counter[tuple[str, str]] = Counter()
        self.model_matmul_flops = 0
        self._launches, self._updating = launches, False
        self._seq_len = seq_len

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code runs as it does without this mode."""
        return True

    @contextmanager
    def tracing(self, updating: bool) -> Iterator[None]:
        # In torch 2.11 this import initializes CUDA, which must not happen before a case's process is forked.
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        run = CachingAutotuner.run

        def run_and_price(kernel: Any, *arguments: Any, **options: Any) -> Any:
            self._price_triton_kernel(kernel, arguments)
            return run(kernel, *arguments, **options)

        self._updating = updating
        with patch.object(CachingAutotuner, "run", run_and_price), self:
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if operator.namespace == "forerun":  # priced by the operators that it calls
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *arguments, **options or {})
        launches_before = self._launches()
        result = operator(*arguments, **options or {})
        if launches := self._launches() - launches_before:
            self._price_operator(operator.overloadpacket.__name__, arguments, result, launches)
        return result

    def _price_operator(self, name: str, arguments: Any, result: Any, launches: int) -> None:
        moved_bytes = _device_bytes(arguments[1:] if name == "copy_" else arguments) + _device_bytes(result)
        if name in _FIRST_MATMUL_OPERAND:
            left, right = arguments[_FIRST_MATMUL_OPERAND[name] :][:2]
            rate = GROUPED_MATMUL_FLOPS_PER_S if name == "_grouped_mm" else MATMUL_FLOPS_PER_S[left.itemsize]
            flops = 2 * left.numel() * right.shape[-1]
            self.model_matmul_flops += 0 if self._updating else flops
            self._add("matmuls", f"{name} {left.dtype}", moved_bytes, launches, flops / rate)
        elif "flash" in name:
            passes = FLASH_BACKWARD_PASSES if "backward" in name else 1
            self._add("attention", name, moved_bytes, launches, passes * self._causal_seconds(arguments[0]))
        elif name == "_fused_adamw_":  # it reads and writes weights, gradients and both moments
            self._add("pointwise", name, 8 * _device_bytes(arguments[0]), launches)
        else:
            self._add("pointwise", name, moved_bytes, launches)

    def _price_triton_kernel(self, kernel: Any, arguments: tuple[Any, ...]) -> None:
        name = kernel.fn.__name__
        parameters = zip(kernel.fn.arg_names, arguments, strict=False)
        also_written = [value for parameter, value in parameters if parameter.startswith("in_out_ptr")]
        moved_bytes = _device_bytes(arguments) + _device_bytes(also_written)
        if name.startswith("triton_tem_"):  # flex attention's are the only templates
            passes = FLEX_BACKWARD_PASSES if "backward" in name else 1
            self._add(
                "attention", name, moved_bytes, 1, UNMASKED_BLOCK_SHARE * passes * self._causal_seconds(arguments[0])
            )
        else:
            self._add("pointwise", name, moved_bytes, 1)

    def _causal_seconds(self, queries: Tensor) -> float:
        """Of a forward pass: two products, over half of the square."""
        return 2 * queries.numel() * self._seq_len / ATTENTION_FLOPS_PER_S

    def _add(self, kind: str, name: str, moved_bytes: int, launches: int, arithmetic_seconds: float = 0) -> None:
        seconds = max(moved_bytes / MEMORY_BYTES_PER_S, arithmetic_seconds) + KERNEL_GAP_SECONDS * launches
        self.seconds["update" if self._updating else kind, name] += seconds
