"""A correct script, from which the tests make others by replacing a line, and the command in this process."""

import textwrap

from lite.cli import main

CORRECT = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

from lite import LightningLite


def train(lite):
    lite.seed_everything(0)
    inputs = torch.randn(37, 6)
    dataset = TensorDataset(inputs, inputs[:, :2].sin())
    net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2))
    model, optimizer = lite.setup(net, torch.optim.Adam(net.parameters(), lr=0.01))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = lite.setup_dataloaders(DataLoader(dataset, batch_size=4, shuffle=True))
    # before the loop
    while loader.epoch < 3:
        for x, y in loader:
            loss = F.mse_loss(model(x), y)
            lite.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            # after the step


if __name__ == "__main__":
    LightningLite("cpu", "ddp_fork", devices=1).launch(train)
"""

TOKENS = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lite import LightningLite


def collate(rows):
    inputs = pad_sequence([row[:-1] for row in rows], batch_first=True)
    return {"inputs": inputs, "labels": pad_sequence([row[1:] for row in rows], True, -100)}


def train(lite):
    lite.seed_everything(0)
    rows = [torch.randint(1, 20, (length,)) for length in torch.randint(2, 14, (50,)).tolist()]
    net = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    net[1].weight = net[0].weight
    model, optimizer = lite.setup(net, torch.optim.AdamW(net.parameters(), lr=0.01))
    loader = lite.setup_dataloaders(DataLoader(rows, batch_size=2, shuffle=True, collate_fn=collate))
    for window in lite.accumulate(loader, steps=2, weight=lambda batch: (batch["labels"] != -100).sum()):
        for batch in window:
            lite.backward(F.cross_entropy(model(batch["inputs"]).flatten(0, 1), batch["labels"].flatten()))
        lite.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    LightningLite("cpu", "ddp_fork", devices=1).launch(train)
"""

STATE = '"model": model, "optimizer": optimizer, "schedule": schedule, "data": loader'
AUTOSAVE = {
    "# before the loop": f'saver = lite.autosave("checkpoints", {{{STATE}}}, every=100)',
    "# after the step": "saver.step()",
}


def edited(source, *edits):
    """Each edit maps texts to their replacements, whose further lines get the indentation of the first."""
    for edit in edits:
        for old, new in edit.items():
            (line,) = [line for line in source.splitlines() if old in line]
            indentation = line[: len(line) - len(line.lstrip())]
            source = source.replace(old, textwrap.indent(new, indentation).removeprefix(indentation))
    return source


class Checker:
    """Runs `lite check` in a folder."""

    def __init__(self, folder, capsys):
        self.folder = folder
        self._capsys = capsys
        self._shown = ""

    def command(self, *arguments):
        """The exit code, and the output with single spaces."""
        code = main(["check", *map(str, arguments)])
        captured = self._capsys.readouterr()
        output = f"{captured.out} {captured.err}"
        print(output, end="")  # pytest shows it if the test fails
        latest = output.removeprefix(self._shown)
        self._shown = output
        return code, " ".join(latest.split())

    def __call__(self, source, *flags, steps=3):
        script = self.folder / "train.py"
        script.write_text(source)
        return self.command("--steps", steps, *flags, script)
