"""Where the engine keeps this rank's gradients and master weights. Its private names are gathered here."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from .parameters import own_range


@dataclass(frozen=True)
class Slot:
    """A parameter's elements from `start` to `stop`, which lie at `offset` in a flat tensor of master weights."""

    parameter: Any
    master: Tensor
    offset: int
    start: int
    stop: int

    def of(self, flat: Tensor) -> Tensor:
        """The same elements in any tensor that is laid out as `master` is."""
        return flat.detach()[self.offset : self.offset + self.stop - self.start]

    def weights(self) -> Tensor:
        """The same elements as the model computes with them."""
        parameter = self.parameter
        if hasattr(parameter, "ds_tensor"):
            return parameter.ds_tensor.detach()[: self.stop - self.start]  # type: ignore[no-any-return]
        return parameter.detach().view(-1)[self.start : self.stop]  # type: ignore[no-any-return]


class Partitions:
    """The gradients of one engine that has an optimizer, from a backward to the step.

    `engine.backward` finishes one engine only, and a GAN's loss passes through two. So the engine's hooks reduce the
    gradients during a plain backward, and `settle` then finishes each engine that was reached.
    """

    def __init__(self, engine: Any, slots: list[Slot], can_wait: bool) -> None:
        self.engine, self.zero, self.slots = engine, engine.optimizer, slots
        #: The ids of the parameters that have a gradient, and of those whose backward is not settled yet.
        self.reached: set[int] = set()
        self.unsettled: set[int] = set()
        self._can_wait, self._local = can_wait, False
        note = self.unsettled.add
        self._hooks = [slot.parameter.register_post_accumulate_grad_hook(lambda it: note(id(it))) for slot in slots]
        for slot in slots:  # for the hooks on `load_state_dict`, which see only the module
            slot.parameter._lite_slot = slot

    def close(self) -> None:
        for hook, slot in zip(self._hooks, self.slots, strict=True):
            hook.remove()
            del slot.parameter._lite_slot

    def settle(self, exchange: bool = True) -> None:
        """Finish the last backward. Without `exchange`, the gradients stay local if the stage allows it."""
        if self.unsettled:
            self.reached |= self.unsettled
            self.unsettled.clear()
            self._local = True
        if self._local and (exchange or not self._can_wait):
            self._local = False
            self._exchange()

    def _exchange(self) -> None:
        self.engine.allreduce_gradients()
        self.zero.backward_epilogue()

    def gradients(self) -> list[Tensor]:
        """What the next step will use and the next backward will add to."""
        raise NotImplementedError

    def step(self) -> None:
        self.engine.step()
        self.reached.clear()

    def clear(self) -> None:
        self.settle(exchange=False)
        if self.reached:
            self.zero.zero_grad()
            self._discard()
            self.reached.clear()
            self._local = False

    def _discard(self) -> None:
        raise NotImplementedError

    def state_replaced(self) -> None:
        """Called when the optimizer's state has new tensors."""


class GroupPartitions(Partitions):
    """Stages 1 and 2 flatten each parameter group, and cut it into one run per rank."""

    def __init__(self, engine: Any) -> None:
        zero, slots = engine.optimizer, []
        for group, master in enumerate(zero.single_partition_of_fp32_groups):
            begin = engine.global_rank * len(master)
            for it, at in zip(zero.round_robin_bit16_groups[group], zero.round_robin_bit16_offsets[group], strict=True):
                start, stop = (min(max(edge - at, 0), it.numel()) for edge in (begin, begin + len(master)))
                slots.append(Slot(it, master, max(at + start - begin, 0), start, stop))
            # A master copy in the same dtype costs memory, and undoes what the script writes to the weights.
            own = zero.parallel_partitioned_bit16_groups[group][engine.global_rank]
            if (own.dtype, own.device) == (master.dtype, master.device):
                master.data = own.data
        zero._link_all_hp_params()
        super().__init__(engine, slots, can_wait=not (zero.partition_gradients or zero.overlap_comm))

    def _exchange(self) -> None:
        super()._exchange()
        if self.zero.cpu_offload:  # add to what `gradients` gives out, not to the engine's second copy of it
            self.zero._offload_partition_only_param_ids |= self.zero._offload_accumulated_param_ids

    def gradients(self) -> list[Tensor]:
        if not self.reached:
            return []
        if self.zero.cpu_offload:
            self.zero._wait_for_offload_copies()
            return [master.grad for master in self.zero.single_partition_of_fp32_groups]
        return [gradient for group in self.zero.averaged_gradients.values() for gradient in group or ()]

    def _discard(self) -> None:
        """The engine's `zero_grad` keeps the gradients that it has reduced already."""
        zero = self.zero
        zero.averaged_gradients.clear()
        zero.all_grad_tensors.clear()
        if zero.cpu_offload:
            zero.reset_cpu_buffers()
            zero._offload_accumulated_param_ids.clear()
            zero._offload_partition_only_param_ids.clear()

    def state_replaced(self) -> None:
        self.zero._relink_hp_params_optimizer_state()


class ParameterPartitions(Partitions):
    """Stage 3 cuts each parameter into one run per rank, and flattens the runs."""

    def __init__(self, engine: Any) -> None:
        zero = engine.optimizer
        slots = [
            Slot(parameter, master, zero.grad_position[zero.get_param_id(parameter)][1], *own_range(parameter))
            for master, group in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True)
            for parameter in group
        ]
        super().__init__(engine, slots, can_wait=False)
        buffers = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        self._gradients = [buffers[it.parameter.ds_id][: it.stop - it.start] for it in slots if it.stop > it.start]

    def gradients(self) -> list[Tensor]:
        if not self.reached:
            return []
        self.zero._offload_copied_param_ids.clear()  # they may be changed, so an offloaded step must copy them again
        return self._gradients

    def _discard(self) -> None:
        self.zero.reset_cpu_buffers()


def refresh_masters(module: nn.Module, _: Any) -> None:
    """A hook after `load_state_dict` in stages 1 and 2, whose next step would bring the old weights back."""
    for parameter in module.parameters(recurse=False):
        if (slot := getattr(parameter, "_lite_slot", None)) is not None:
            slot.of(slot.master).copy_(slot.weights())
