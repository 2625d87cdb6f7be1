"""Token mixers. Each name in `model.mixers` has a module here, and one in `model/mixers` if it can be trained."""

from functools import cache
from importlib import import_module

from forerun.arch.parts import Mixer


@cache
def mixer_class(name: str) -> type[Mixer]:
    spec: type[Mixer] = import_module(f"{__name__}.{name}").SPEC
    return spec


def mixer_name(mixer: Mixer) -> str:
    return type(mixer).__module__.rpartition(".")[2]
