import io
import itertools
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from lite import LightningLite
from lite.loggers import progress, workload
from tests.support import forked


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """What stays on the screen."""
        shown = []
        for line in self.getvalue().split("\n"):
            screen = ""
            for part in line.split("\r"):
                screen = part + screen[len(part) :]
            shown.append(screen.rstrip())
        return shown


@pytest.mark.parametrize("how", ["batches", "windows", "windows inside"])
def test_a_file_gets_plain_lines_from_rank_zero(how, capfd, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress, "perf_counter", lambda: clock[0])

    def slow_collate(samples):
        clock[0] += 1
        return samples

    def run(lite):
        loader = lite.setup_dataloaders(DataLoader(range(64), 8, collate_fn=slow_collate))
        batches = {
            "batches": lite.progress(loader),
            "windows": itertools.chain.from_iterable(lite.progress(lite.accumulate(loader, 2))),
            "windows inside": itertools.chain.from_iterable(lite.accumulate(lite.progress(loader), 2)),
        }
        for _ in batches[how]:
            clock[0] += 3
            lite.log("loss", 0.25)

    forked().launch(run)
    output = capfd.readouterr().err
    steps = 4 if how == "batches" else 2
    assert "\r" not in output and len(output.splitlines()) <= 2
    assert f"{steps}/{steps}" in output and output.endswith("loss=0.25, 4 samples/s, data wait 25%]\n")


def test_print_does_not_tear_the_bar(monkeypatch):
    terminal, lite = Terminal(), LightningLite("cpu")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(sys, "stdout", terminal)
    for step in lite.progress(range(2)):
        lite.print("step", step)
        lite._lite_job.say_once("a note")
    *lines, bar, _ = terminal.lines()
    assert lines == ["step 0", "Lite: a note", "step 1"] and bar.startswith("100%") and "2/2" in bar


def test_a_bar_reads_a_gpus_loss_one_drawing_later(monkeypatch):
    terminal, lite = Terminal(), LightningLite("cpu")
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_BAR_SECONDS", 0)
    monkeypatch.setattr(progress, "HostCopy", lambda loss: SimpleNamespace(read=lambda: loss.value))
    for step in lite.progress(range(4)):
        lite._lite_reporter.latest["loss"] = SimpleNamespace(is_cuda=True, value=step)
    assert re.findall(r"loss=(\d)", terminal.getvalue())[:5] == ["0", "0", "1", "2", "3"]


def test_a_weight_that_counts_tokens_gives_their_rate_and_the_utilisation(capfd, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(workload, "peak_flops", lambda job: 1200)

    def run(lite):
        model = lite.setup(torch.nn.Linear(4, 5, bias=False))
        lengths = lite.setup_dataloaders(DataLoader([1, 1, 9, 9], 2))
        for weight in (len, torch.sum):
            for _ in lite.progress(lite.accumulate(lengths, weight=weight)):
                clock[0] += 2
        del model

    forked().launch(run)
    by_samples, by_tokens = capfd.readouterr().err.splitlines()
    assert by_samples.endswith("2 samples/s, data wait 0%]")
    assert by_tokens.endswith("2 samples/s, 10 tokens/s, MFU ~50%, data wait 0%]")


@pytest.mark.parametrize(
    ("windows", "start", "total"),
    [(None, 3, 8), ({"steps": 3}, 1, 3), ({"samples": 12}, 2, 6), ({"samples": 6}, 4, 11)],
)
def test_a_resumed_bar_starts_where_the_run_stopped(windows, start, total, monkeypatch):
    """24 of 64 samples were used, in batches of another size."""
    lite = LightningLite("cpu")
    model = torch.nn.Linear(1, 1)
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    first, second = lite.setup_dataloaders(DataLoader(torch.ones(64, 1), 4), DataLoader(torch.ones(64, 1), 8))
    for batch in itertools.islice(first, 6):
        lite.backward(model(batch).mean())
        optimizer.step()
    second.load_state_dict(first.state_dict())

    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    starts = []
    monkeypatch.setattr(progress._Display, "show_if_due", lambda display, now: starts.append(display._bar.n))
    for item in lite.progress(second if windows is None else lite.accumulate(second, **windows)):
        if windows is None:
            lite.backward(model(item).mean())
        else:
            lite.forward_backward(item, lambda batch: model(batch).mean() * 0 + 0.5)
        optimizer.step()
    assert starts[0] == start and f" {total}/{total} " in terminal.lines()[0]
    assert f" {start}/{total} " in terminal.getvalue()  # drawn before the first step
    assert ("loss=0.5," in terminal.lines()[0]) == (windows is not None)
