"""Token mixers. Each module here builds the spec of the same name in `arch/mixers`."""

from importlib import import_module

from forerun.arch.mixers import mixer_name
from forerun.arch.parts import Mixer
from forerun.model.mixers.base import MixerModule


def build_mixer(spec: Mixer) -> MixerModule:
    module: MixerModule = import_module(f"{__name__}.{mixer_name(spec)}").MODULE(spec)
    return module
