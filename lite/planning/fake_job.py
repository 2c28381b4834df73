"""One rank of a job whose other ranks do not exist. All that differs from a real job is in this file."""

import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lite import core
from lite.adapters.patches import patched
from lite.collectives.channel import Channel
from lite.data import shares
from lite.precision import choose_precision
from lite.runtime.cluster import Cluster
from lite.runtime.job import Job, Membership, Notes
from lite.runtime.launch import Launcher
from lite.runtime.processes import environment
from lite.startup.runner import Runner
from lite.strategies.common.transport import SWITCH
from lite.strategies.mesh.context import model as context_model
from lite.strategies.mesh.pipeline import pipeline
from lite.strategies.mesh.pipeline.deferred_checks import DeferredChecks
from lite.strategies.mesh.pipeline.links import Form, pack, room_for, unpack
from lite.strategies.mesh.pipeline.schedule import Links
from lite.strategies.mesh.pipeline.shared_weights import WindowCopies
from lite.strategies.mesh.pipeline.side_effects import KeptGraphs
from lite.strategies.mesh.tensor import ModelTrial
from lite.strategies.mesh.tensor.sublayers import Sublayer
from lite.strategy import Strategy

from .adapter import fake_process_group
from .fake_tensors import mark_fake
from .meter import Meter

_CPU = torch.device("cpu")
#: A pipeline stage's pickled message to the next, and the forms of the tensors that go with it.
Letter = tuple[bytes, list[Form]]


def _skipped(*arguments: Any) -> None:
    pass


@dataclass
class Neighbours:
    """Stands in for a stage's links. The stages are planned in order, so each gets what the one before has sent."""

    #: It is told of the traffic.
    meter: Meter
    #: What the stage before has sent for its first micro-batch. All are alike.
    incoming: Letter | None
    outgoing: Letter | None = None

    def connect(self, job: Job) -> Any:
        ranks = job.mesh.ranks_along("pipeline")
        stage = job.mesh.index("pipeline")
        earlier: Any = _Link(self, ranks[stage - 1 : stage + 1], is_to_later=False) if stage > 0 else None
        later: Any = _Link(self, ranks[stage : stage + 2], is_to_later=True) if stage + 1 < len(ranks) else None
        return Links(earlier, later, later, earlier)


@dataclass
class _Link:
    """Both directions to one neighbour, with the methods and the buffers of the pipeline's `Link`."""

    neighbours: Neighbours
    ranks: list[int]
    is_to_later: bool
    sending: list[Tensor] = field(default_factory=list)
    #: For each micro-batch that waits for its backward, the answer that the next stage would give.
    answers: list[Letter] = field(default_factory=list)

    def send(self, message: Any, tensors: Sequence[Tensor]) -> None:
        neighbours = self.neighbours
        packed = pack(tensors, _CPU)
        self.sending.append(packed)
        neighbours.meter.note_sent(packed.nbytes, self.ranks, is_ring=False)
        if self.is_to_later:
            forms = [Form(tensor.shape, tensor.dtype) for tensor in tensors]
            neighbours.outgoing = neighbours.outgoing or (pickle.dumps(message), forms)
            has_gradient = [tensor.requires_grad for tensor in tensors]
            self.answers.append((pickle.dumps((has_gradient, None)), list(compress(forms, has_gradient))))

    def receive(self) -> tuple[Any, list[Tensor]]:
        letter = self.answers.pop(0) if self.is_to_later else self.neighbours.incoming
        assert letter is not None
        pickled, forms = letter
        packed = room_for(forms, _CPU)
        mark_fake(packed)
        return pickle.loads(pickled), unpack(packed, forms)

    def finish_sending(self) -> None:
        self.sending.clear()

    expect = send_tensors = _skipped


@contextmanager
def fake_job(strategy: Strategy, precision: str, cluster: Cluster, neighbours: Neighbours) -> Iterator[Any]:
    """Yields the `LightningLite` of that rank."""
    plugin = choose_precision(precision, "cpu")
    job = Job(Membership(cluster), (_CPU,), plugin, timeout=1800, check_replicas=False, notes=Notes())
    strategy.job = job
    strategy.validate()
    job.membership.arrange(strategy.axes(cluster), job.timeout)
    launcher = Launcher(job, None, True, strategy.axes)
    replacements: list[tuple[Any, str, Any]] = [
        (core, "resolve", lambda arguments: (job, strategy, launcher)),
        (Launcher, "join", _skipped),
        (Notes, "say_once", _skipped),
        (Runner, "watch_training", _skipped),
        (Channel, "_post", _meet_alike_ranks),
        (shares, "counts_its_samples", lambda job: True),  # or a stage before the last would hear of no samples
        (pipeline, "_connect", neighbours.connect),
        # The checks and trials of a first step.
        (DeferredChecks, "add", _skipped),
        (KeptGraphs, "check", _skipped),
        (Sublayer, "_try", lambda *arguments: {}),
        (ModelTrial, "run_once", _skipped),
        (context_model, "try_block", _must_attend),
    ]
    with ExitStack() as stack:
        stack.enter_context(fake_process_group(cluster.global_rank, cluster.world_size))
        stack.enter_context(environment(**{SWITCH: "0"}))
        for owner, name, replacement in replacements:
            stack.enter_context(patched(owner, name, lambda original, new=replacement: new))  # type: ignore[misc]
        stack.enter_context(patched(WindowCopies, "__init__", _as_in_later_windows))
        stack.enter_context(patched(F, "scaled_dot_product_attention", _always_fused))
        stack.callback(job.patches.release)
        job.join(cluster, Channel(dist.group.WORLD))
        yield core.LightningLite()


def _must_attend(name: str, copy: Any, *arguments: Any) -> bool:
    """Without the trial, only a block that calls torch's attention is taken to be fit for `context`. A norm is too."""
    return next(copy.model.children(), None) is not None


def _meet_alike_ranks(
    channel: Channel, call: str, pickled: bytes, failure: str | None, merge: Any = None
) -> Callable[[], Any]:
    """Every rank brings what this one does."""
    messages = [pickle.loads(pickled)] * channel.size
    return lambda: messages if merge is None else functools.reduce(merge, messages)


def _as_in_later_windows(original: Any) -> Any:
    """A pipeline's first window copies weights between the stages, to find out which are needed there."""

    def without_copies(copies: WindowCopies, stage: Any, kind: Any, job: Job) -> None:
        stage.used_elsewhere[kind] = []
        original(copies, stage, kind, job)

    return without_copies


def _always_fused(attention: Any) -> Any:
    """With dropout or narrower values the CPU keeps the whole attention matrix, which a GPU's kernels do not."""

    def fused(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        width = value.shape[-1]
        if width < query.shape[-1]:
            value = F.pad(value, (0, query.shape[-1] - width))
        return attention(query, key, value, attn_mask, 0.0, *args, **kwargs)[..., :width]

    return fused
