"""The manual stays true: its Python blocks run, its links lead somewhere, and its names exist."""

import ast
import multiprocessing
import os
import re
import sys
import types

import pytest
import torch

from lite import LightningLite
from lite.runtime.launch import ForkLauncher
from lite.runtime.processes import kill_group, release_thread_pools
from lite.startup import resolve
from tests.support import ROOT, forked, run_script, write_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SECONDS_PER_PAGE = 120

IMPORTS = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lite import LightningLite
"""
HUB_MODEL = """
from transformers import LlamaConfig, LlamaForCausalLM

name = "tiny"
sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
LlamaForCausalLM(LlamaConfig(vocab_size=8, **sizes)).save_pretrained(name)
"""
LAUNCHED = """
lite = LightningLite(accelerator="cpu")
lite.launch()
"""
TEXT = """
dataset = [torch.randint(1, 8, (length,)) for length in range(2, 8)]

def collate(samples):
    tokens = nn.utils.rnn.pad_sequence(samples, batch_first=True)
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}
"""
LLAMA = """
model = LlamaForCausalLM.from_pretrained(name)
optimizer = torch.optim.AdamW(model.parameters())
"""
CLASSIFIER = """
dataset = [(torch.randn(4), number % 3) for number in range(21)]
collate = None
model = nn.Linear(4, 3)
optimizer = torch.optim.AdamW(model.parameters())
"""
SET_UP = """
model, optimizer = lite.setup(model, optimizer)
loader = lite.setup_dataloaders(DataLoader(dataset, batch_size=4, collate_fn=collate))
"""
#: What a page's fragments take for granted, beside IMPORTS. Other pages start from nothing.
PRELUDES = {
    "bmuf.md": "",
    "deepspeed.md": """
from pathlib import Path

from lite.strategies import DeepSpeedStrategy

Path("ds_config.json").write_text("{}")
""",
    "fsdp.md": """
class Block(nn.Linear):
    pass

def Transformer():
    return nn.Sequential(Block(4, 4), Block(4, 4))
""",
    "quantized.md": HUB_MODEL + LAUNCHED,
    "finetune.md": HUB_MODEL + TEXT,
    "larger.md": HUB_MODEL + LAUNCHED + LLAMA + "tokens = torch.randint(8, (2, 5))",
    "faster.md": HUB_MODEL + TEXT + LAUNCHED + LLAMA + SET_UP,
    "data.md": LAUNCHED + CLASSIFIER + SET_UP,
    "checkpoints.md": LAUNCHED + CLASSIFIER + SET_UP,
    "collectives.md": "",
    "compile.md": "",
    "logging.md": "",
    "precision.md": "",
    "reproducible.md": "",
    "grid.md": """
fields = [(torch.randn(2, 6, 6), torch.randn(2, 6, 6)) for _ in range(8)]
""",
    "rpc.md": """
def Encoder(width):
    return nn.Linear(4, width)

def Decoder(width):
    return nn.Linear(width, 1)

loader = [(torch.randn(3, 4), torch.randn(3, 1))] * 2
""",
}


def python_blocks(page):
    """Each block's source, padded so that a traceback has the page's line numbers."""
    text = page.read_text()
    fences = [fence for fence in FENCE.finditer(text) if fence[1] == "python"]
    return ["\n" * text.count("\n", 0, fence.start(2)) + fence[2] for fence in fences]


def run_block(source, page, namespace):
    code = compile(source, str(page), "exec")
    devices = re.search(r"devices=(\d+)", source)
    if devices and ".launch()" in source:  # every rank runs such a script from its first line
        forked(devices=int(devices[1])).launch(lambda _: exec(code, namespace))
    elif source.lstrip().startswith("torch_harmonics."):  # a line from inside `run`
        import torch_harmonics.distributed

        from lite.strategies import GridStrategy

        names = {"torch_harmonics": torch_harmonics}
        forked(GridStrategy(h=2)).launch(lambda lite: exec(code, names | {"grid": lite.strategy.grid}))
    else:
        exec(code, namespace)


def run_page(page, folder):
    """Runs in a child process, as its main module. There is no script to start again, so all ranks are forked."""
    os.setpgid(0, 0)
    os.chdir(folder)
    torch.cuda.device_count = lambda: 0
    resolve._LAUNCHERS.update(popen=ForkLauncher, spawn=ForkLauncher)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if page.name in PRELUDES:
        exec(IMPORTS + PRELUDES[page.name], vars(main))
    for source in python_blocks(page):
        run_block(source, page, vars(main))


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path):
    release_thread_pools()
    child = multiprocessing.get_context("fork").Process(target=run_page, args=(page, tmp_path))
    child.start()
    try:
        child.join(SECONDS_PER_PAGE)
        assert child.exitcode == 0, "it timed out" if child.exitcode is None else "see the captured stderr"
    finally:
        if child.exitcode is None:
            kill_group(child.pid)
            child.join()


@pytest.mark.slow
def test_the_readmes_script_starts_its_own_ranks_and_prints_the_same_losses(tmp_path):
    """With several GPUs, `LightningLite()` means several processes."""
    losses = []
    for devices in (1, 2):
        folder = tmp_path / str(devices)
        folder.mkdir()
        source = python_blocks(PAGES[0])[0].replace("LightningLite()", f"LightningLite('cpu', devices={devices})")
        output = run_script(write_script(folder, source), cwd=folder).stdout
        losses.append([float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)])
    assert losses[0][-1] < 0.6 * losses[0][0]
    assert losses[1] == pytest.approx(losses[0], abs=2e-3)


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}" not in prose(PAGES[0])] == []


def test_the_api_reference_has_a_docstring_for_every_member():
    public = [name for name in dir(LightningLite) if not name.startswith("_")]
    assert [name for name in public if not getattr(LightningLite, name).__doc__] == []


def test_the_page_of_messages_has_errors_and_notes_in_whole():
    page = pytest.importorskip("docs.generated_pages").messages_page()
    assert "<code>accumulate</code> takes <code>steps</code> or <code>samples</code>, not both." in page
    assert "saved … on …, and stopping." in page
    assert "could save but not resume. Store dicts, lists, numbers, strings and tensors" in page
    assert ">resumed from ….<" in page  # however short
    assert "Under ddp_sharded the loss must depend" in page  # a constant is filled in
    assert "Runs your own training loop" not in page
    assert "passed on to the script" not in page
    assert re.search(r"<h4 [^>]*>A loader cannot be saved in the middle", page)  # or the search ranks it too low


def test_the_page_on_hangs_quotes_real_messages():
    files = [*(ROOT / "lite").rglob("*.py"), *(ROOT / "strategies").rglob("*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    messages = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and type(node.value) is str)
    cells = re.findall(r"^\| (`.*?) \|", prose(ROOT / "docs/hangs.md"), re.MULTILINE)
    quotes = [quote for cell in cells for quote in re.findall(r"`(.+?)`", cell)]
    assert quotes
    assert [quote for quote in quotes if quote not in messages] == []
