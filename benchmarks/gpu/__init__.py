"""The tests and benchmarks for a real GPU: `make gpu`. The dry run shares their models' shapes."""

DENSE_1_3B = {"layers": 24, "hidden": 2048, "heads": 16, "kv_heads": 16, "ffn_hidden": 5504, "vocab": 50304}
DENSE_1_3B |= {"tied": True, "qk_norm": False}
MOE_3B = {"layers": 14, "hidden": 2048, "heads": 16, "kv_heads": 4, "vocab": 32768}
MOE_3B |= {"moe": {"experts": 32, "top_k": 4, "expert_hidden": 1024}}
DENSE_WIDE = {"layers": 8, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn_hidden": 14336, "vocab": 32768}
# 6.4B parameters, whose state is 72 GiB.
MOE_6B = {"layers": 24, "hidden": 2560, "heads": 20, "kv_heads": 4, "vocab": 32768}
MOE_6B |= {"moe": {"experts": 22, "top_k": 4, "expert_hidden": 1280, "shared_hidden": 3840}}
LLAMA_8B = {"like": "llama-3.1-8b"}
