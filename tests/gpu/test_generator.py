import pytest
import torch
from helpers import EXPERTS, GEMMA_4_EDGE, LATENT, QWEN_3_5, random_tokens, tiny_model

from forerun.model.decoder import empty_decoder
from forerun.model.generation import Sampling, generate
from forerun.model.packed_weights import pack_weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MODELS = {
    "windows": {"head_dim": 64, "window": 9, "global_every": 2},
    "shared keys": GEMMA_4_EDGE,
    "sinks": {"qk_norm": False, "attention_sinks": True, "moe": EXPERTS},
    "latent": LATENT,
    "recurrence": QWEN_3_5,
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 0.03), (torch.bfloat16, 0.2)])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_log_probabilities_are_those_of_a_full_pass_on_the_cpu(name, dtype, tolerance):
    exact = tiny_model(**MODELS[name], context=512)
    model = empty_decoder(exact.shape, torch.device("cuda"), dtype)
    model.load_state_dict(exact.state_dict())
    pack_weights(model)
    shared = random_tokens(1, 30)[0].tolist()
    prompts = [shared + random_tokens(1, 1 + 7 * index, seed=index)[0].tolist() for index in range(9)]
    for samples in generate(model, prompts, Sampling(200, 1, 0.95), range(0, 300, 100), 300, samples=3):
        for found in samples:
            logits = exact(torch.tensor([found.prompt + found.ids[:-1]])).value[0, len(found.prompt) - 1 :]
            expected = logits.log_softmax(1)[range(len(found.ids)), found.ids]
            assert (torch.tensor(found.logprobs) - expected).abs().mean() < tolerance
