"""Point PyTorch's compiler at Forerun's lasting cache."""

import os

import torch

from forerun.core.compile_cache import CACHE_VARIABLE, compile_cache_folder, compiled_code_fingerprint


def keep_compiled_kernels() -> None:
    """Triton's kernels go into the same folder, unless TRITON_CACHE_DIR is set."""
    torch.compiler.config.cache_key_tag = (
        os.environ.get("TORCH_COMPILE_CACHE_KEY_TAG", "") + compiled_code_fingerprint()
    )
    folder = compile_cache_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # a container's home folder may be read-only, and PyTorch's own folder then serves
        return
    if os.access(folder, os.W_OK):
        os.environ[CACHE_VARIABLE] = str(folder)
