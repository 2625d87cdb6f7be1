"""What LoRA and DPO require of a job."""

from forerun.core.errors import InputError
from forerun.job.lora_spec import ROWWISE_KINDS
from forerun.job.schema import Job

DEFAULT_DPO_BETA = 0.1


def check_fine_tuning(job: Job) -> None:
    train = job.train
    if job.lora and train.optimizer not in (None, "adamw"):
        raise InputError("LoRA adapters are trained with AdamW. Remove train.optimizer, or [lora].")
    _check_8_bit_products(job)
    if job.lora and job.lora.token_ids and job.model.vocab and max(job.lora.token_ids) >= job.model.vocab:
        raise InputError(
            f"lora.token_ids has {max(job.lora.token_ids)}, but the model's tokens are 0 to {job.model.vocab - 1}."
        )
    if train.dpo_beta and not train.document_mask:
        raise InputError("DPO needs train.document_mask, or a rejected reply would see the chosen one. Remove the key.")
    if train.dpo_beta and train.balance_loss_weight:
        raise InputError(
            "DPO's loss is per pair, so it takes no balance loss per token. Remove train.balance_loss_weight."
        )


def _check_8_bit_products(job: Job) -> None:
    precision = job.train.precision
    if precision == "int8" and not job.lora:
        raise InputError(
            'train.precision = "int8" multiplies frozen weights, so it needs a [lora] section. To train all weights, '
            'use "auto" or "fp8". For an int8 model to serve, use `forerun export --quantize int8`.'
        )
    needed = ROWWISE_KINDS.get(precision)
    if job.lora and needed and job.lora.quantize not in (None, needed):
        raise InputError(
            f'train.precision = "{precision}" stores the frozen weights as {needed}, and cannot multiply those of '
            f'lora.quantize = "{job.lora.quantize}". Remove one of the two keys.'
        )


def check_has_weights(job: Job) -> None:
    """A plan needs only the shape, but a run needs the model."""
    if not job.model.weights and (job.lora or job.train.dpo_beta):
        what = "[lora] adapts" if job.lora else "DPO on preference pairs tunes"
        raise InputError(f"{what} a pretrained model. Set model.weights to its folder or hub id.")


def with_objective_for(job: Job, has_pairs: bool) -> Job:
    """Preference pairs select DPO."""
    if job.train.dpo_beta and not has_pairs:
        raise InputError(
            "train.dpo_beta needs preference pairs, with chosen and rejected replies. The dataset has none."
        )
    if not has_pairs or job.train.dpo_beta:
        return job
    return job.model_copy(update={"train": job.train.model_copy(update={"dpo_beta": DEFAULT_DPO_BETA})})
