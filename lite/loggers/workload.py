"""How large a job is and how much it has computed, for its first line, the progress bar and `ThroughputMonitor`."""

from torch import nn

from lite.runtime.peaks import peak_flops
from lite.train.training import Training

# Per token, a weight costs a multiplication and an addition in the forward, and as much for each of its gradients.
_FLOPS_OF_TRAINED_WEIGHT = 6
_FLOPS_OF_FROZEN_WEIGHT = 4


class Workload:
    """Reads what the job knows anyway, so it starts no exchange."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self.job = training.job

    @property
    def tokens(self) -> float:
        """What the `weight=` of `accumulate` has counted so far, over all ranks."""
        return self._training.accumulation.total_weight

    def tokens_with_open_window(self) -> float:
        """The same, once the other ranks' counts for the current window have arrived."""
        self._training.accumulation.wait_for_total()
        return self.tokens

    def peak_flops(self) -> float | None:
        """Of one device, where it is known."""
        return peak_flops(self.job)

    def parameter_counts(self) -> tuple[int, int]:
        """The elements of all models' parameters, and those of them that this rank holds."""
        total = own = 0
        for model in self._training.models:
            spread = model.pieces()
            for name, weight in model.module.named_parameters():
                piece = spread.get(name)
                total += weight.numel() if piece is None else piece.shape.numel()
                own += weight.numel() if piece is None else sum(part.numel() for part in piece.parts.values())
        return total, own

    def samples_so_far(self) -> int:
        """What the open training passes have handed out, over all ranks. Theirs are taken to be like this rank's."""
        passes = [current for current in self._training.accumulation.loops.passes if current.trained]
        shards = self.job.mesh.data_count if self.job.in_step else 1
        rounds = [(current, step) for current in passes for step in range(current.trained)]
        return sum(current.round_total(step) or current.real_size(step) * shards for current, step in rounds)

    def flops_per_token(self) -> int | None:
        """An estimate for a dense model, without attention. None unless exactly one model is set up."""
        models = list(self._training.models)
        if len(models) != 1:
            return None
        module = models[0].module
        spread = models[0].pieces()
        flops = 0
        for path, layer in module.named_modules():
            if isinstance(layer, nn.Embedding):  # a look-up computes nothing
                continue
            for name, weight in layer.named_parameters(path, recurse=False):
                size = spread[name].shape.numel() if name in spread else weight.numel()
                flops += size * (_FLOPS_OF_TRAINED_WEIGHT if weight.requires_grad else _FLOPS_OF_FROZEN_WEIGHT)
        return flops
