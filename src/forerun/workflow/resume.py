"""What a job may change when its run goes on. What it leaves unset comes from the run."""

import math
from pathlib import Path

import xxhash

from forerun.job.errors import InputError
from forerun.job.files import hash_file
from forerun.job.hub import weight_files, weights_folder
from forerun.job.like import spell_out
from forerun.job.load import Table, differences, overlay, validate_job
from forerun.job.resolved import ResolvedJob
from forerun.job.schema import Job, ModelSpec
from forerun.job.shape import complete_shape
from forerun.runs.checkpoints import course_at, last_whole_checkpoint
from forerun.runs.folder import RunFolder
from forerun.runs.listener import Listener

# These fix which tokens each step sees, or what the stored state means.
_FIXED_TRAIN_KEYS = ("seq_len", "global_batch", "seed", "optimizer", "document_mask")


def fingerprint_weights(name: str) -> str:
    return xxhash.xxh3_128_hexdigest("".join(hash_file(path) for path in weight_files(weights_folder(name))).encode())


def continued_job(run: RunFolder, given: Job, listener: Listener) -> Job:
    run.check_records()
    stored = run.job()
    _check_same_model(run, stored.model, _reachable(given.model, stored.model, listener))
    base = stored.model_dump(exclude_none=True, exclude={"layout": True, "train": {"micro_batch"}})
    if not stored.diloco.store:
        del base["diloco"]
    changes = given.model_dump(exclude_unset=True, exclude={"model": True})
    if given.model.weights and Path(given.model.weights).exists():
        changes["model"] = {"weights": given.model.weights}
    job = validate_job(overlay(base, changes), str(run.job_file))
    fixed = {"train": set(_FIXED_TRAIN_KEYS)}
    _refuse(run, stored.model_dump(include=fixed), job.model_dump(include=fixed))
    return job


def alone_after_diloco(run: RunFolder, job: ResolvedJob, tokens: float | None) -> ResolvedJob:
    """A length in tokens still counts what the other workers gave."""
    if tokens is None:
        return job
    step = last_whole_checkpoint(run, lambda _: None) or 0
    tokens_left = max(0, tokens - course_at(run, step, job.train).tokens)
    steps = step + math.ceil(tokens_left / (job.train.global_batch * job.train.seq_len))
    return job.model_copy(
        update={"train": job.train.model_copy(update={"steps": steps}), "shared_tokens": math.ceil(tokens)}
    )


def _reachable(given: ModelSpec, stored: ModelSpec, listener: Listener) -> ModelSpec:
    """A run needs its origin no more, and may have moved away from it."""
    origin = given.weights or given.like
    if origin is None:
        return given
    unchanged_hub_id = origin == stored.weights and not Path(origin).is_absolute()
    if not unchanged_hub_id:
        try:
            spell_out(ModelSpec(like=given.like, weights=given.weights))  # alone, so that only its own faults show
        except InputError as error:
            if Path(origin).exists() or (given.weights and not stored.weights):
                raise
            listener.say(f"{error} Going on with the run's own model.")
        else:
            return spell_out(given)
    return given.model_copy(update={"like": None, "weights": None})


def _check_same_model(run: RunFolder, stored: ModelSpec, given: ModelSpec) -> None:
    if given.weights and fingerprint_weights(given.weights) != run.identity().weights_fingerprint:
        raise InputError(f"model.weights is not what {run.path} was started from. Restore it, or choose another --out.")
    origin = {"like", "weights"}
    before = stored.model_dump(exclude_none=True, exclude=origin)
    after = overlay(before, given.model_dump(exclude_none=True, exclude=origin))
    # These can be spelled in several ways, so they are compared once the shape is complete.
    loose = dict.fromkeys(("window", "global_every", "global_layers", "context", "vocab"))
    _refuse(run, {"model": before | loose}, {"model": after | loose})
    after["context"] = max(after["context"], min(before["context"], run.job().train.seq_len or 0))
    if given.like:
        after["vocab"] = max(after["vocab"], before["vocab"])
    shapes = (complete_shape(ModelSpec.model_validate(keys)).model_dump() for keys in (before, after))
    _refuse(run, *({"model": shape} for shape in shapes))


def _refuse(run: RunFolder, before: Table, after: Table) -> None:
    if changed := differences(before, after):
        listed = "; ".join(f"{key} was {old}, and is now {new}" for key, (old, new) in changed.items())
        raise InputError(f"{run.path} cannot go on: {listed}. Undo that, or start a new run with another --out.")
