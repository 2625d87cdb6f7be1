"""Generate on the null library, and estimate a decoding step by the roofline."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from benchmarks.gpu import LLAMA_8B
from benchmarks.gpu.decoding import CONTEXT_TOKENS, ROWS, bandwidth_limit_seconds, random_decoder
from benchmarks.gpu_dry import stand_ins
from benchmarks.gpu_dry.null_cuda import NullCuda
from benchmarks.gpu_dry.roofline import Roofline
from forerun.model.decoder import Decoder
from forerun.model.generation import Sampling, generate
from forerun.model.generation.batch import STEPS_AHEAD
from forerun.model.generation.passes import Decoding
from forerun.model.kernels import grouped_matmul

_BURSTS = 4
_SORT_PASSES = 5  # a radix sort has one for each byte of a value, and one more sorts by row


@dataclass(frozen=True)
class GenerationCase:
    gpu: str
    label: str
    model: dict[str, Any]
    context_tokens: int = 0  # of each sequence in the estimate. 0 makes none
    target_share: float = 0.0  # of the limit that the memory's bandwidth sets

    @property
    def name(self) -> str:
        return f"{self.gpu}-generate-{self.label}"


class GenerationTrace(NamedTuple):
    description: str
    faults: list[str]


_SHALLOW = {
    "llama": LLAMA_8B | {"layers": 2},
    "qwen3.5": {"like": "qwen3.5-0.8b", "layers": 4},
    "gemma4": {"like": "gemma-4-e2b", "layers": 10, "shared_kv_layers": 5, "vocab": 32_000},
    "gpt-oss": {"like": "gpt-oss-20b", "layers": 2},
    "latent": {"like": "deepseek-v3", "layers": 2, "moe": {"dense_layers": 1, "experts": 16, "groups": 4}},
}
GENERATION_CASES = [
    *(GenerationCase("h100", f"8b-{tokens}", LLAMA_8B, tokens, target_share=0.6) for tokens in CONTEXT_TOKENS),
    *(GenerationCase(gpu, label, model) for gpu in ("h100", "t4") for label, model in _SHALLOW.items()),
]


def trace_generation(case: GenerationCase) -> GenerationTrace:
    null = NullCuda(case.gpu)
    stand_ins.replace_measurements()
    grouped_matmul.row_ranges = lambda ends_e: [slice(0, 1)] * len(ends_e)  # no kernel writes the row counts
    decoder = random_decoder(case.model, torch.device("cuda"))
    shape = decoder.shape

    syncs = []

    def count_syncs(_: int) -> bool:
        syncs.append(null.host_syncs())
        return True

    prompts = [[1] * 200 + [2 + index] * (1 + 9 * index) for index in range(ROWS // 8)]
    sampling = Sampling(_BURSTS * STEPS_AHEAD["cuda"])
    list(generate(decoder, prompts, sampling, (), shape.vocab, samples=8, should_continue=count_syncs))
    burst_syncs = syncs[-1] - syncs[-2]
    description = f"The host waits {burst_syncs} time(s) in {STEPS_AHEAD['cuda']} decoding steps."
    reads_row_counts = shape.moe and not grouped_matmul.has_grouped_kernel(decoder.device, decoder.compute_dtype, ())
    faults = [description] if burst_syncs > 1 and not reads_row_counts else []
    if not case.context_tokens:
        return GenerationTrace(description, faults)
    share, estimate = _estimate(decoder, case.context_tokens, null)
    if share < case.target_share:
        faults.append(f"The estimate is {share:.0%} of the bandwidth limit, and the target is {case.target_share:.0%}.")
    return GenerationTrace(f"{description} {estimate}", faults)


class _DecodingRoofline(Roofline):
    """Writing to the cache and looking up embeddings touch only a few rows of their largest argument."""

    def _price_operator(
        self, operator: Any, arguments: Any, options: dict[str, Any], result: Any, launches: int
    ) -> None:
        name = operator.overloadpacket.__name__
        if name in ("scatter_", "embedding", "gather"):
            moved = arguments[3] if name == "scatter_" else result
            self._add("pointwise", name, 2 * moved.nbytes, launches)
        elif name == "sort":
            self._add("pointwise", name, _SORT_PASSES * 2 * sum(tensor.nbytes for tensor in result), launches)
        else:
            super()._price_operator(operator, arguments, options, result, launches)


@torch.no_grad()
def _estimate(decoder: Decoder, context_tokens: int, null: NullCuda) -> tuple[float, str]:
    shape = decoder.shape
    decoding = Decoding(decoder, decoder.new_cache(ROWS, context_tokens), Sampling(), shape.vocab, cuda_graphs=False)
    inputs_3b = torch.zeros(3, ROWS, dtype=torch.int64, device="cuda")
    decoding.step(inputs_3b)
    roofline = _DecodingRoofline(1, context_tokens, null.launches)
    launches_before = null.launches()
    with roofline.tracing(updating=False):
        decoding.step(inputs_3b)
    limit_seconds = bandwidth_limit_seconds(shape, context_tokens)
    seconds = roofline.seconds.total()
    costliest = ", ".join(f"{name} {1e3 * own:.2f}" for (_, name), own in roofline.seconds.most_common(12))
    return limit_seconds / seconds, (
        f"Roofline estimate for {ROWS} sequences of {context_tokens:,} tokens, not a measurement: "
        f"{1e3 * seconds:.1f} ms and {null.launches() - launches_before:,} kernels per step, "
        f"{ROWS / seconds:,.0f} tokens/s, {limit_seconds / seconds:.0%} of the bandwidth limit. In ms: {costliest}."
    )
