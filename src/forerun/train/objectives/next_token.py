"""Next-token prediction: the cross-entropy of the targets."""

from forerun.train.batches import Batch, Fields
from forerun.train.objectives.base import Logits, Loss, Objective


class NextToken(Objective):
    def on_host(self, batch: Batch) -> Batch:
        return self.with_shared_prefixes(self.with_target_bound(batch))

    def loss(self, logits: Logits, fields: Fields) -> Loss:
        return Loss(logits.cross_entropy(fields["targets"]), (fields["targets"] >= 0).sum())


OBJECTIVE = NextToken
