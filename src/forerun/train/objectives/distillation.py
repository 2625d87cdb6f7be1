"""Distillation from a frozen teacher, which may be any causal model that transformers opens.

Only the teacher's last hidden states are kept. Its logits are computed in chunks, beside the student's.
"""

from typing import Any

import torch
from torch import Tensor

from forerun.core.errors import InputError
from forerun.core.hub import weights_folder
from forerun.core.os_errors import quiet_libraries
from forerun.job.resolved import ResolvedTrain
from forerun.parallel.parallelize import ParallelModel
from forerun.train.batches import Batch, Fields
from forerun.train.objectives.base import Logits, Loss, Objective

_PROBE_TOKENS = 8


def _keep_stream_in_fp32(model: Any) -> None:
    """As the student does under FP16, since the residual stream of Gemma 3 overflows it. Autocast casts it back."""
    model.get_input_embeddings().register_forward_hook(lambda _, __, embedded: embedded.float())
    for name, module in model.named_modules():
        if name.endswith("layernorm") and type(module).__name__.endswith("RMSNorm"):
            module.register_forward_pre_hook(lambda _, arguments: (arguments[0].float(), *arguments[1:]))


class Teacher:
    def __init__(self, name: str, vocab: int, device: torch.device, dtype: torch.dtype) -> None:
        """`vocab` is the student's. A table may be padded past the tokenizer's size, so the two can differ."""
        try:
            with quiet_libraries():
                import transformers

                transformers.logging.disable_progress_bar()
                opener: Any = transformers.AutoModelForCausalLM
                model, found = opener.from_pretrained(
                    weights_folder(name),
                    dtype=dtype,
                    use_safetensors=True,
                    trust_remote_code=False,
                    output_loading_info=True,
                )
        except (OSError, ValueError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"train.teacher: transformers cannot open {name}: {reason}") from error
        if missing := sorted(found["missing_keys"]):
            raise InputError(f"train.teacher: {name} lacks the tensor {missing[0]}.")
        self._model: Any = model.requires_grad_(False).eval().to(device)
        self._is_fp16 = dtype == torch.float16
        if self._is_fp16:
            _keep_stream_in_fp32(self._model)
        self._vocab, config = vocab, self._model.config.get_text_config()
        self._cap = getattr(config, "final_logit_softcapping", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._check_head(name, device)

    @torch.no_grad()
    def probabilities(self, hidden_nd: Tensor) -> Tensor:
        found_nv = self._logits(hidden_nd)[:, : self._vocab].softmax(1, dtype=torch.float32)
        return torch.nn.functional.pad(found_nv, (0, self._vocab - found_nv.shape[1]))

    @torch.no_grad()
    def hidden_states(self, tokens_bt: Tensor, positions_bt: Tensor) -> Tensor:
        """Positions that restart keep documents apart."""
        with self._autocast(tokens_bt):
            outputs = self._model.base_model(input_ids=tokens_bt, position_ids=positions_bt, use_cache=False)
        hidden_btd: Tensor = outputs[0].to(self._model.dtype)
        return hidden_btd

    def _autocast(self, tokens: Tensor) -> torch.autocast:
        return torch.autocast(tokens.device.type, torch.float16, enabled=self._is_fp16)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model.get_output_embeddings()(hidden)
        logits = logits if self._scale == 1 else logits * self._scale
        return (logits / self._cap).tanh() * self._cap if self._cap else logits

    @torch.no_grad()
    def _check_head(self, name: str, device: torch.device) -> None:
        tokens = torch.arange(_PROBE_TOKENS, device=device)[None]
        with self._autocast(tokens):
            expected = self._model(input_ids=tokens).logits.float()
        found = self._logits(self.hidden_states(tokens, tokens)).float()
        if expected.shape != found.shape or (expected - found).norm() > 0.02 * expected.norm():
            raise InputError(
                f"train.teacher: {name} does more after its last layer than a linear head, so it cannot teach."
            )


class Distillation(Objective):
    """The logged `loss` is that of the true tokens alone, so that it compares with other runs."""

    metric_names = ("distillation_loss",)

    def __init__(self, model: ParallelModel, settings: ResolvedTrain) -> None:
        super().__init__(model, settings)
        if settings.teacher and model.stages[-1].last:
            self._teacher = Teacher(settings.teacher, model.shape.vocab, model.mesh.device, model.compute_dtype)

    def on_host(self, batch: Batch) -> Batch:
        return self.with_target_bound(batch)

    def prepare(self, fields: Fields) -> Fields:
        return fields | {"teacher_states": self._teacher.hidden_states(fields["inputs"], fields["positions"])}

    def loss(self, logits: Logits, fields: Fields) -> Loss:
        states_nd, targets_bt = fields["teacher_states"].flatten(0, 1), fields["targets"]
        blended, true_tokens = logits.soft_cross_entropy(
            targets_bt, lambda tokens: self._teacher.probabilities(states_nd[tokens]), self.settings.teacher_weight
        )
        return Loss(blended, (targets_bt >= 0).sum(), {"loss": true_tokens, "distillation_loss": blended.detach()})


OBJECTIVE = Distillation
