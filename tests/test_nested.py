import dataclasses
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch.utils.data import TensorDataset

from lite import LightningLite
from lite.nested import count_samples, move, walk

META = torch.device("meta")
Pair = namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    name: str = "a"


class Tagged(UserDict):
    def __init__(self, tag, items):
        super().__init__(items)
        self.tag = tag


class Graph:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Graph(self.x.to(device))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: [x, "a", 1, None],
        lambda x: (x, [x]),
        lambda x: Pair(x, "a"),
        lambda x: OrderedDict(a={"b": x}),
        lambda x: defaultdict(list, a=x),
        lambda x: MappingProxyType({"a": x}),
        lambda x: deque([x], maxlen=3),
        lambda x: SimpleNamespace(x=x),
        lambda x: Tagged("t", {"a": x}),
        Frozen,
    ],
)
def test_moving_keeps_the_container_and_leaves_the_original_alone(make):
    batch = make(torch.ones(3))
    moved = move(batch, META)
    assert type(moved) is type(batch)
    assert getattr(moved, "tag", None) == getattr(batch, "tag", None)
    for (_, old), (_, new) in zip(walk(batch), walk(moved), strict=True):
        assert (old.is_cpu and new.is_meta) if isinstance(old, torch.Tensor) else old == new
    assert count_samples(batch) == 3


def test_objects_with_a_to_method_move_themselves():
    graph, module = move([Graph(torch.ones(1)), torch.nn.Linear(1, 1)], META)
    assert graph.x.is_meta and module.weight.is_meta


def test_to_device_returns_the_same_module():
    module = torch.nn.Linear(1, 1)
    assert LightningLite("cpu").to_device(module) is module


@pytest.mark.parametrize("batch", [["a", "b", "c"], {"text": ["a", "b", "c"]}, [("a", "b", "c"), ("d", "e", "f")]])
def test_counting_samples_without_tensors(batch):
    assert count_samples(batch) == 3


def test_a_batch_class_without_a_to_method_is_moved_as_a_copy():
    class Inner:
        __slots__ = ("x",)

    class Batch:
        pass

    batch = Batch()
    batch.inner, batch.labels, batch.dataset = Inner(), [torch.ones(1)], TensorDataset(torch.ones(1))
    batch.inner.x = torch.ones(1)
    moved = move(batch, META)
    assert type(moved) is Batch and moved.inner.x.is_meta and moved.labels[0].is_meta
    assert batch.inner.x.is_cpu and moved.dataset is batch.dataset
