"""`lite plan` as a user calls it."""

import gc
import json
import signal
import textwrap

import pytest
import torch
import transformers

from lite.cli import main
from lite.planning.adapter import forget_meshes
from tests.support import on_ranks, write_script

MODELS = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(8))
        self.read = read

    def forward(self, features):
        for position in range(8):
            features = self.blocks[position](features)
        self.read(features)
        return features


def plain(read=id):
    return Net(read), torch.randn(4096, 512)


def branching():
    return plain(lambda features: bool(features.sum() > 0))


def selecting():
    return plain(lambda features: features.nonzero())


def listing():
    return plain(lambda features: features.tolist())


def failing():
    return plain(lambda features: features.view(7))


class Positional(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)

    def forward(self, features):
        positions = torch.arange(features.shape[1]).unsqueeze(1)
        heads = super().forward(features + positions).unsqueeze(1)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads).squeeze(1)


def positional():
    return nn.Sequential(Positional(), Positional()), torch.randn(1, 4096, 64)


def no_batch():
    return Net(id)
"""


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_script(tmp_path, MODELS, "models.py")
    (tmp_path / "typed.json").write_text('{"model_type": "gpt2", "n_layer": "2"}')
    transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, n_positions=512).save_pretrained("gpt")

    def run(arguments):
        code = main(["plan", "--devices", "2", "--memory", "1GiB", *arguments.split()])
        return code, *capsys.readouterr()

    forget_meshes()
    threads = torch.get_num_threads()
    handler = signal.getsignal(signal.SIGINT)
    yield run
    signal.signal(signal.SIGINT, handler)
    torch.set_num_threads(threads)
    gc.unfreeze()


def test_it_recommends_the_cheapest_that_fits(plan):
    code, out, _ = plan("models.py:plain --strategy fsdp --precision 32 --optimizer sgd --json")
    result = json.loads(out)
    kept, recomputed = result["meshes"]
    assert (code, result["recommended"]) == (0, kept)
    assert (kept["activation_checkpointing"], recomputed["activation_checkpointing"]) == (False, True)
    assert (kept["weights"], kept["optimizer"]) == (pytest.approx(8 * 513 * 512 * 4 / 2, rel=0.01), 0)
    assert kept["activations"] > 8 * 4096 * 512 * 4


@pytest.mark.slow
def test_the_advice_follows_the_memory(plan):
    code, out, _ = plan("gpt --tokens 512")
    assert code == 0
    assert 'strategy="mesh:' in out
    assert "tensor=2" in out
    code, out, _ = plan("gpt --tokens 512 --strategy fsdp --memory 200MiB")
    assert (code, out.splitlines()[-1]) == (0, "  model, optimizer = lite.setup(model, optimizer, keep_logits=False)")
    code, out, _ = plan("gpt --tokens 512 --strategy fsdp --memory 1MiB")
    assert code == 1
    assert out.splitlines()[-1].startswith("Nothing fits")


@pytest.mark.slow
def test_each_pair_of_axes_is_planned_once_and_more_only_if_nothing_fits(plan):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 4096, "num_attention_heads": 8}
    transformers.MixtralConfig(**sizes, num_hidden_layers=2, num_local_experts=4).save_pretrained("experts")
    arguments = "experts --tokens 4k --devices 4 --devices-per-machine 2 --samples 1 --json --memory"
    pair = "mesh:shard=1,context=2,tensor=2"
    code, out, _ = plan(f"{arguments} 1G")
    assert code == 0
    assert {entry["strategy"] for entry in json.loads(out)["meshes"]} == {pair}
    code, out, _ = plan(f"{arguments} 5MiB")
    result = json.loads(out)
    assert (code, result["recommended"], result["refused"]) == (1, None, {})
    assert {entry["strategy"] for entry in result["meshes"]} == {pair, "mesh:shard=1,context=2,expert=2,tensor=2"}


def train_as_advised(lite, config, setup):
    model = transformers.AutoModelForCausalLM.from_config(config)
    names = {"lite": lite, "model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    exec(setup, names)
    ids = torch.ones(1, 64, dtype=torch.int64)
    for window in lite.accumulate([{"input_ids": ids, "labels": ids}] * 2, 2):
        loss = lite.forward_backward(window, lambda batch: names["model"](**batch).loss)
        names["optimizer"].step()
    return loss.isfinite().item()


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["fsdp", "mesh:tensor=2", "mesh:context=2", "mesh:pipeline=2"])
def test_the_advice_runs_as_it_is_pasted(plan, mesh):
    sizes = {"hidden_size": 32, "intermediate_size": 256, "vocab_size": 2048, "num_attention_heads": 4}
    config = transformers.Qwen2Config(**sizes, num_key_value_heads=2, num_hidden_layers=4)
    config.save_pretrained("qwen")
    arguments = f"qwen --tokens 2k --strategy {mesh} --precision 32 --json"
    least = min(entry["peak"] for entry in json.loads(plan(arguments)[1])["meshes"])
    advice = json.loads(plan(f"{arguments} --memory {least / 0.899 / 1e6}MB")[1])["advice"]
    strategy, setup = textwrap.dedent(advice.partition("\n")[2]).split("\nmodel, ")
    names = {}
    exec(strategy, names)
    assert names["strategy"].activation_checkpointing_policy
    names["strategy"].start_method = "fork"
    assert on_ranks(train_as_advised, config, f"model, {setup}", strategy=names["strategy"]) == [True, True]


@pytest.mark.slow
def test_context_is_the_last_resort_for_blocks_that_a_real_run_may_refuse(plan):
    meshes = "--strategy mesh:context=2 --strategy mesh:pipeline=2"
    result = json.loads(plan(f"models.py:positional {meshes} --samples 1 --precision 32 --json")[1])
    assert "context" in result["meshes"][0]["strategy"]
    assert "pipeline" in result["recommended"]["strategy"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("models.py:branching", "`aten._local_scalar_dense.default` at models.py:"),
        ("models.py:selecting", "`aten.nonzero.default` at models.py:"),
        ("models.py:listing", "`Tensor.tolist` at models.py:"),
        ("models.py:failing --strategy fsdp", "shape '[7]' is invalid"),
        ("models.py:no_batch", "must return a model and a batch"),
        ("models.py:absent", "has no function `absent`"),
        ("models.py", "Name the function"),
        ("absent.py:plain", "No such file"),
        ("models.py:plain --tokens 8", "makes its own batch"),
        ("models.py:plain --samples 5", "multiple of the batch size"),
        ("gpt", "--tokens"),
        ("gpt --tokens 513", "has 512 positions"),
        ("gpt --tokens 0", "--tokens"),
        (". --tokens 8", "config.json"),
        ("typed.json --tokens 8", "n_layer"),
        ("gpt --tokens 1k", "`--tokens 1024`"),
        ("gpt --tokens 8 --memory 80", "with its unit"),
        ("gpt --tokens 8 --devices 12", "--devices-per-machine"),
        ("gpt --tokens 8 --optimizer lion", "adamw"),
        ("gpt --tokens 8 --precision 12", "precision"),
        ("gpt --tokens 8 --strategy ddp", "must be fsdp or a mesh"),
        ("gpt --tokens 8 --strategy mesh:tensor=3", "multiple of 3"),
    ],
)
def test_a_mistake_gets_one_line(plan, arguments, words):
    code, out, err = plan(arguments)
    assert (code, out) == (2, "")
    assert words in err.splitlines()[-1]
