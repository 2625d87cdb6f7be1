"""Check that the packages of an optional extra are installed, without importing them."""

import re
from importlib import metadata
from importlib.util import find_spec

from forerun.core.errors import missing_extra

_EXTRA_MODULES = {  # any other extra is named after its one module
    "int8": ("torchao", "transformers", "accelerate"),
    "mlflow": ("mlflow", "sqlalchemy", "alembic"),
    "serve": ("transformers", "accelerate", "fastapi", "uvicorn", "openai"),
}


def require_extra(extra: str, purpose: str) -> None:
    if not all(map(find_spec, _EXTRA_MODULES.get(extra, (extra,)))):
        raise missing_extra(extra, purpose)


def has_version(distribution: str, min_version: tuple[int, ...]) -> bool:
    try:
        installed = metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return False
    return tuple(map(int, re.findall(r"\d+", installed))) >= min_version
