"""What the decoder asks of a token mixer."""

from typing import Any

from torch import nn

from forerun.model.cache import Cache
from forerun.model.token_layout import TokenLayout


class MixerModule(nn.Module):
    """A subclass is built from its spec, and is called as `mixer(x_btd, inputs, cache)`.

    It returns its output, or a pair of that and the keys and values that it lends to later layers.
    """

    def inputs(self, tokens: TokenLayout) -> tuple[Any, ...]:
        """A named tuple of all that follows from the tokens' positions. It is made outside the compiled block."""
        raise NotImplementedError

    def new_cache(self, cache: Cache) -> Any:
        """The stores that it adds to generation's cache, which `forward` then receives and updates."""
        raise NotImplementedError
