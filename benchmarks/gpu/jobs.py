"""The benchmarks' jobs. Forerun chooses all that they leave unset, and document masks are always on."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from benchmarks.gpu import DENSE_1_3B, DENSE_WIDE, LLAMA_8B, MOE_3B, MOE_6B
from forerun.job.load import overlay

Table = dict[str, Any]
DataKind = Literal["documents", "chats", "chats_with_system_prompt", "pairs"]

MIN_STEPS = 8  # a few of them compile or capture, and the median leaves those out


@dataclass(frozen=True)
class Variant:
    label: str = "default"
    changes: Table = field(default_factory=dict)  # sections of a job file
    trainer: Literal["forerun", "transformers"] = "forerun"
    reuses_kernels: bool = False  # those that the variant before it compiled


@dataclass(frozen=True)
class Benchmark:
    """Its variants do the same work, and are compared with the first. All but `documents` fine-tune the model."""

    name: str
    data: DataKind
    job: Table
    variants: tuple[Variant, ...] = (Variant(),)
    dataset_tokens: int = 2_000_000
    mean_text_tokens: int = 1000  # of a document, a chat or a pair's prompt and one reply
    gpu_gib: float | None = None  # the rest of a larger GPU is kept occupied
    max_planned_seconds: float = 150  # in steps

    @property
    def is_fine_tune(self) -> bool:
        return self.data != "documents"

    def job_of(self, variant: Variant) -> Table:
        return overlay(overlay({"layout": {"dp": 1}}, self.job), variant.changes)

    def with_keys(self, **sections: Table) -> "Benchmark":
        return replace(self, job=overlay(self.job, sections))


def _steps(global_batch: int | None, seq_len: int = 2048, **keys: Any) -> Table:
    batch = {"global_batch": global_batch} if global_batch else {}
    return {"steps": MIN_STEPS, "seq_len": seq_len} | batch | keys


def _in(precision: str) -> Variant:
    return Variant(precision, {"train": {"precision": precision}})


def _rival(label: str, micro_batch: int) -> Variant:
    changes = {"train": {"micro_batch": micro_batch, "optimizer": "adamw"}, "layout": _ALL_ON_DEVICE}
    return Variant(label, changes, trainer="transformers")


_CONSUMER_GPU_GIB = 23.5  # free on a 24 GB card
_ALL_ON_DEVICE = {"recompute": "none", "offload": "none"}
_LORA_8B = {"model": LLAMA_8B, "lora": {}}
_QLORA_8B = {"model": LLAMA_8B, "lora": {"quantize": "nf4"}}
_LORA_1B = {"model": {"like": "llama-3.2-1b"}, "lora": {}, "train": {"epochs": 1, "seq_len": 4096, "global_batch": 4}}
_SHARED_OR_NOT = (Variant(), Variant("unshared", {"train": {"share_prefixes": False}}))

NOT_YET_MEASURED = (
    Benchmark(
        "lora-8bit",
        "chats",
        _LORA_8B | {"train": _steps(4, 4096, micro_batch=1)},
        (_in("fp8"), _in("int8")),
    ),
    Benchmark("full", "chats", {"model": LLAMA_8B, "train": _steps(None, 4096)}, (Variant(), _in("fp8"))),
    Benchmark("short-lora", "chats", _LORA_8B | {"train": {"epochs": 1, "seq_len": 2048}}),
    Benchmark(
        "full-24gb",
        "chats",
        {"model": {"like": "qwen2.5-7b"}, "train": _steps(None), "cluster": {"host_memory": "64 GB"}},
        gpu_gib=_CONSUMER_GPU_GIB,
    ),
    Benchmark(
        "qlora-long",
        "chats",
        _QLORA_8B | {"train": _steps(1, 131_072, steps=4)},
        gpu_gib=_CONSUMER_GPU_GIB,
        max_planned_seconds=600,  # the plan prices attention over the whole sequence, and not over each chat
    ),
    Benchmark("dpo", "pairs", overlay(_LORA_1B, {"train": {"dpo_beta": 0.1}}), _SHARED_OR_NOT, 500_000),
    Benchmark("system-prompt", "chats_with_system_prompt", _LORA_1B, _SHARED_OR_NOT, 500_000),
    Benchmark("qlora", "chats", _QLORA_8B | {"train": _steps(4, 4096)}),
    Benchmark(
        "offload",
        "documents",
        {"model": MOE_6B | {"layers": 4}, "train": _steps(64, micro_batch=8), "layout": _ALL_ON_DEVICE},
        (Variant("offloaded", {"layout": {"offload": "optimizer"}}), Variant("on-device")),
    ),
    Benchmark(
        "kernel-cache",
        "chats",
        overlay(_LORA_1B, {"model": {"like": "smollm2-360m"}}),
        (Variant("cold"), Variant("cached", reuses_kernels=True)),
        200_000,
    ),
)

MEASURED_BEFORE = (
    Benchmark("lora", "chats", _LORA_8B | {"train": _steps(4, 4096)}, (Variant(), _rival("peft", 1))),
    Benchmark(
        "dense",
        "documents",
        {"model": DENSE_1_3B, "train": _steps(96)},
        # Its activations and logits take twice the room of Forerun's.
        (Variant(), _rival("transformers", 6)),
    ),
    Benchmark("moe", "documents", {"model": MOE_3B, "train": _steps(256)}),
    Benchmark("fp8", "documents", {"model": DENSE_WIDE, "train": _steps(64)}, (_in("fp8"), Variant())),
    Benchmark(
        "graphs",
        "chats",
        {"model": {"like": "smollm2-135m"}, "lora": {}, "train": _steps(8, 1024, steps=50)},
        (Variant(), Variant("no-graphs", {"train": {"cuda_graphs": False}})),
        mean_text_tokens=300,
    ),
)


def tiny(benchmark: Benchmark) -> Benchmark:
    """A size for a CPU, at which the benchmark's own code can be tested."""
    model: Table = {"layers": 2, "hidden": 64, "heads": 2, "kv_heads": 1, "ffn_hidden": 128, "vocab": 1024}
    if "moe" in benchmark.job["model"]:
        model["moe"] = {"experts": 4, "expert_hidden": 32}
    train = {"seq_len": 256, "global_batch": 8, "fp8_emulate": True, "fp8_min_width": 64}
    smaller = replace(benchmark, job=benchmark.job | {"model": model}, dataset_tokens=20_000, mean_text_tokens=50)
    return smaller.with_keys(train=train)
