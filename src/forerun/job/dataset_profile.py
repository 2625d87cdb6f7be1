"""What a step's time depends on in a dataset of conversations. The defaults are those of plain text."""

from forerun.job.section import Section


class DatasetProfile(Section):
    target_share: float = 1.0  # of the tokens, those that have a loss
    conversation_tokens: int | None = None  # the length of the conversation that a token is in, on average
    # Shares of a packed sequence that are left without padding, and with each shared prefix once:
    own_share: float = 1.0
    common_share: float = 0.0  # with the other sequences

    def computed_share(self, rows: float) -> float:
        """Of the tokens of a micro-batch of `rows` sequences, when prefixes are shared."""
        return self.own_share + self.common_share / max(1.0, rows)


PLAIN_TEXT = DatasetProfile()
