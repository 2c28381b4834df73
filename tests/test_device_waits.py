"""A steady step never makes the host wait for the device, so the host can queue the next one meanwhile."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lite.strategies import MeshStrategy
from tests.device_waits import device_waits
from tests.support import Cases

WAITING = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool(x.sum() > 0),
    "equal": lambda x: torch.equal(x, x + 1),
    "tolist": lambda x: (x * 2).tolist(),
    "cpu": lambda x: x.cpu().numpy(),
    "to": lambda x: x.to("cpu"),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "copied": lambda x: torch.empty(3).copy_(x).tolist(),
    "upload": lambda x: torch.tensor([1, 2]).to(x.device),
    "made there": lambda x: torch.tensor([1, 2], device=x.device),
}


@pytest.mark.parametrize("name", WAITING)
def test_the_counter_finds_a_wait(name):
    x = torch.ones(3)
    with device_waits() as waits:
        WAITING[name](x)
    assert len(waits) == 1 and "tests/test_device_waits.py" in waits[0]


def test_the_counter_passes_over_the_hosts_own_tensors():
    x, step = torch.ones(3), torch.tensor(1.0)
    with device_waits() as waits:
        x[torch.tensor([0, 1]).to(x.device, non_blocking=True)].mul(step.add(1).item())
        torch.randperm(4).tolist()
    assert waits == []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 16)
        self.down = nn.Linear(16, 8)
        self.register_buffer("scale", torch.ones(8))

    def forward(self, x):
        return x + F.dropout(self.down(self.up(self.norm(x)).relu()), 0.1) * self.scale


def blocks():
    return nn.Sequential(Block(), Block(), nn.Linear(8, 8))


def waits_of_steady_steps(lite, model, window=1):
    """The replica check reads the weights after steps 1 to 4, 8, 16 and so on. This looks at the steps between."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model, optimizer = lite.setup(model, torch.optim.AdamW(trained))
    samples = TensorDataset(torch.randn(40 * window, 8), torch.randn(40 * window, 8))
    windows = iter(lite.accumulate(lite.setup_dataloaders(DataLoader(samples, 2)), steps=window))

    def train(steps):
        for _ in range(steps):
            for x, y in next(windows):
                lite.backward(F.mse_loss(model(x), y))
            lite.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()

    train(8)
    with device_waits() as waits:
        train(2)
    return sorted(set(waits))


cases = Cases()


@cases.add
def plain(lite):
    return waits_of_steady_steps(lite, blocks())


@cases.add
def windows(lite):
    return waits_of_steady_steps(lite, blocks(), window=2)


@cases.add
def batch_norm(lite):
    return waits_of_steady_steps(lite, blocks().append(nn.BatchNorm1d(8)))


def tensor_axis():
    return MeshStrategy(tensor=2, tensor_plan={"*.up": "colwise", "*.down": "rowwise"})


CONFIGURATIONS = {
    "ddp": {"strategy": "ddp"},
    "reproducible": {"strategy": "ddp", "reproducible": True},
    "fsdp": {"strategy": "fsdp"},
    "fsdp in bf16": {"strategy": "fsdp", "precision": "bf16-mixed"},
    "tensor axis": {"strategy": tensor_axis},
}


@pytest.mark.parametrize("name", cases)
@pytest.mark.parametrize("configuration", CONFIGURATIONS)
def test_a_steady_step_does_not_wait(configuration, name):
    assert cases.results(name, **CONFIGURATIONS[configuration]) == [[], []]


@pytest.mark.slow
def test_nor_does_one_of_lora_under_fsdp():
    peft = pytest.importorskip("peft")

    def lora(lite):
        return waits_of_steady_steps(lite, peft.get_peft_model(blocks(), peft.LoraConfig(target_modules=["up"])))

    assert Cases({"lora": lora}).results("lora", "fsdp") == [[], []]
