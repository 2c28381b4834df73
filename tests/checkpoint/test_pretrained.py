"""Hub folders: Lite writes what a model's own `save_pretrained` writes, and loads what `from_pretrained` loads."""

import json
import os
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_model
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.core_model_loading import Chunk, WeightConverter

from lite import LightningLite, MisconfigurationException
from lite.checkpoint import pretrained
from lite.cli import main
from tests.support import assert_close, forked, on_ranks

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
TOKENS = torch.arange(10).view(2, 5)


def llama():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True))
    model.generation_config.max_new_tokens = 7
    return model


def mixtral():
    """The hub keeps each expert's weights apart."""
    torch.manual_seed(0)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **HEADS, num_local_experts=4))


def fused_on_the_hub():
    """Two layers' weights become one tensor."""
    model = llama()
    targets = ["mlp.gate_proj.weight", "mlp.up_proj.weight"]
    model._weight_conversions = [WeightConverter("mlp.both.weight", targets, [Chunk(0)])]
    return model


def lora():
    options = {"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    model = get_peft_model(
        llama(), LoraConfig(target_modules=["q_proj", "o_proj"], modules_to_save=["norm"], **options)
    )
    model.add_adapter("second", LoraConfig(target_modules=["up_proj"], **options))
    return model


def added_adapter():
    model = llama()
    model.add_adapter(LoraConfig(r=2, init_lora_weights=False, target_modules=["v_proj"]))
    return model


def tensors_in(folder):
    files = folder.rglob("*.safetensors")
    return {
        f"{file.parent.relative_to(folder)}/{key}": value for file in files for key, value in load_file(file).items()
    }


def configurations_in(folder):
    def unordered(pairs):
        return {key: sorted(value, key=str) if isinstance(value, list) else value for key, value in pairs}

    files = folder.rglob("*config.json")
    return {file.relative_to(folder): json.loads(file.read_text(), object_pairs_hook=unordered) for file in files}


def assert_same_folder(folder, expected):
    assert_close(tensors_in(folder), tensors_in(expected))
    assert configurations_in(folder) == configurations_in(expected)
    assert not list(folder.glob(".*"))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("strategy", "devices", "builds"),
    [
        ("fsdp", 3, (mixtral, fused_on_the_hub, lora)),
        slow("ddp", 2, (llama, added_adapter)),
        slow("deepspeed_stage_3", 2, (llama, mixtral, lora)),
        slow("mesh:shard=2,tensor=2", 4, (llama, mixtral)),
        slow("mesh:expert=2", 2, (mixtral,)),
        slow("mesh:pipeline=2", 2, (llama, mixtral, lora)),
    ],
)
def test_the_folder_is_that_of_one_process(tmp_path, strategy, devices, builds):
    def run(lite):
        for build in builds:
            model = lite.setup(build())
            lite.save_pretrained(model, tmp_path / build.__name__)
            lite.save({"model": model}, tmp_path / f"{build.__name__}.ckpt", sharded=build is not mixtral)

    on_ranks(run, strategy=strategy, devices=devices)
    for build in builds:
        name = build.__name__
        build().save_pretrained(tmp_path / f"plain-{name}")
        assert_same_folder(tmp_path / name, tmp_path / f"plain-{name}")
        if build is not fused_on_the_hub:  # no configuration tells of its conversion
            assert main(["export", str(tmp_path / f"{name}.ckpt"), str(tmp_path / f"exported-{name}")]) == 0
            assert_same_folder(tmp_path / f"exported-{name}", tmp_path / f"plain-{name}")
    if lora in builds:
        assert_close(PeftModel.from_pretrained(llama(), tmp_path / "lora")(TOKENS).logits, lora()(TOKENS).logits)


def test_a_model_replaces_an_earlier_one_of_any_number_of_files(tmp_path, monkeypatch):
    lite = LightningLite("cpu")
    (tmp_path / "tokenizer.json").write_text("{}")
    for build, file_bytes in ((llama, 10**6), (mixtral, 9000), (llama, 9000), (mixtral, 10**6)):
        monkeypatch.setattr(pretrained, "FILE_BYTES", file_bytes)
        lite.save_pretrained(build(), tmp_path)
        assert (len(list(tmp_path.glob("model*"))) > 2) == (file_bytes == 9000)
        assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), build().state_dict())
    assert (tmp_path / "tokenizer.json").exists()


def test_weights_that_the_script_untied_are_both_written(tmp_path):
    model = llama()
    model.lm_head.weight = nn.Parameter(torch.randn(37, 16))
    LightningLite("cpu").save_pretrained(model, tmp_path)
    assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


def test_a_kill_at_any_change_of_the_folder_leaves_a_whole_model_or_none(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "FILE_BYTES", 9000)
    lite = LightningLite("cpu")
    old, new = llama(), llama()
    new.load_state_dict({name: weight + 1 for name, weight in old.state_dict().items()})

    def save_and_die(changes):
        def counted(function):
            def call(*args, **kwargs):
                if next(countdown, None) is None:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)

            return call

        countdown = iter(range(changes))
        os.unlink, os.replace = counted(os.unlink), counted(os.replace)
        lite.save_pretrained(new, tmp_path)

    outcomes = []
    while "new" not in outcomes:
        lite.save_pretrained(old, tmp_path)
        assert not list(tmp_path.glob(".*"))  # the killed save's draft
        if not (child := os.fork()):
            try:
                torch.set_num_threads(1)
                save_and_die(3 * len(outcomes))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert len(outcomes) < 20
        if not (tmp_path / "config.json").exists():
            outcomes.append("none")
            continue
        found = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
        outcomes.append("old" if torch.equal(found["lm_head.weight"], old.lm_head.weight) else "new")
        assert_close(found, (old if outcomes[-1] == "old" else new).state_dict())
    assert set(outcomes) == {"old", "none", "new"}


def test_what_cannot_be_written_is_refused_on_all_ranks(tmp_path):
    (tmp_path / "file").touch()
    lora().save_pretrained(tmp_path / "adapter")

    def run(lite):
        model = lite.setup(llama())
        prompted = get_peft_model(llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
        for wrong, folder, message in (
            (nn.Linear(1, 1), tmp_path / "new", "transformers or PEFT"),
            (lite.setup(prompted), tmp_path / "new", "learned prompt"),
            (model, tmp_path / "file", "is kept"),
            (model, tmp_path / "adapter", "holds an adapter"),
            (model, "memory://tuned", "only local"),
        ):
            with pytest.raises(MisconfigurationException, match=message):
                lite.save_pretrained(wrong, folder)

    forked("fsdp").launch(run)
    assert not (tmp_path / "new").exists()


def test_export_needs_the_configuration_and_all_weights_that_it_writes(tmp_path, capsys):
    lite, path = LightningLite("cpu"), str(tmp_path / "checkpoint")
    lite.save({"model": nn.Linear(1, 1)}, path)
    assert main(["export", path, f"{tmp_path}/out/"]) == 2 and "no configuration" in capsys.readouterr().err
    lite.save({"model": llama()}, path, filter={"model": lambda name, _: "norm" not in name})
    assert main(["export", path, f"{tmp_path}/out"]) == 2 and "lacks 5" in capsys.readouterr().err
    lite.save({"model": lora()}, path, filter={"model": lambda name, _: "lora_" in name or "to_save" in name})
    assert main(["export", path, f"{tmp_path}/out"]) == 0
    lora().save_pretrained(tmp_path / "plain")
    assert_same_folder(tmp_path / "out", tmp_path / "plain")


# Loading


def test_load_raw_takes_a_safetensors_file_or_a_hub_folder(tmp_path):
    def gpt2():
        torch.manual_seed(0)
        sizes = {"vocab_size": 37, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    def plain():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5))
        model[2].weight = model[0].weight
        return model

    llama().save_pretrained(tmp_path / "llama", max_shard_size=9000)
    mixtral().save_pretrained(tmp_path / "mixtral")
    gpt2().transformer.save_pretrained(tmp_path / "gpt2")  # without a prefix, as on the hub
    save_model(plain(), tmp_path / "plain.safetensors")
    sources = {llama: "llama", mixtral: "mixtral", gpt2: "gpt2/model.safetensors", plain: "plain.safetensors"}

    def run(lite):
        for build, name in sources.items():
            model = build()
            for weight in model.parameters():
                nn.init.zeros_(weight)
            model = lite.setup(model)
            before = torch.get_rng_state()
            lite.load_raw(tmp_path / name, model)
            assert torch.equal(torch.get_rng_state(), before)
            assert_close(dict(lite.full_state_dict(model)), dict(build().state_dict()))

    on_ranks(run, strategy="fsdp", devices=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "devices"), [("deepspeed_stage_3", 2), ("mesh:shard=2,tensor=2", 4), ("mesh:pipeline=2", 2)]
)
def test_load_raw_of_a_hub_folder_into_empty_weights(tmp_path, strategy, devices):
    llama().bfloat16().save_pretrained(tmp_path, max_shard_size=5000)

    def run(lite):
        with lite.init_module(empty_init=True):
            model = llama()
        model = lite.setup(model)
        lite.load_raw(tmp_path, model)
        return dict(lite.full_state_dict(model))

    expected = dict(llama().bfloat16().float().state_dict())
    assert_close(on_ranks(run, strategy=strategy, devices=devices), [expected] * devices)


def test_a_hub_folder_that_is_damaged_or_does_not_fit_changes_nothing(tmp_path, capsys):
    lite = LightningLite("cpu")
    model = llama()
    transformers.LlamaForSequenceClassification(model.config).save_pretrained(tmp_path, max_shard_size=9000)
    with pytest.raises(MisconfigurationException, match=r"unexpected keys \['score.weight'\]"):
        lite.load_raw(tmp_path, model)
    assert main(["inspect", str(tmp_path)]) == 0 and "safetensors" in capsys.readouterr().out
    file = sorted(tmp_path.glob("*.safetensors"))[1]
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(MisconfigurationException, match=f"{file.name}.*damaged"):
        lite.load_raw(tmp_path, model)
    file.unlink()
    with pytest.raises(MisconfigurationException, match=f"{file.name} is missing"):
        lite.load_raw(tmp_path, model)
    assert_close(model.state_dict(), llama().state_dict())


def test_a_checkpoint_of_lite_opens_under_the_name_of_a_safetensors_file(tmp_path):
    lite = LightningLite("cpu")
    lite.save({"step": 3}, tmp_path / "model.safetensors")
    assert lite.load(tmp_path / "model.safetensors") == {"step": 3}


def mapped_files(model):
    """The inodes of the files in which the large weights lie."""
    inodes = set()
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, _, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if any(start <= weight.data_ptr() < end for weight in model.parameters() if weight.nbytes >= 1 << 16):
            inodes.add(int(inode))
    return inodes


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("strategy", ["fsdp", slow("deepspeed_stage_3")])
def test_the_ranks_share_one_file_of_converted_weights_and_keep_their_writes_apart(tmp_path, strategy):
    sizes = SIZES | {"hidden_size": 128, "intermediate_size": 256}
    config = transformers.MixtralConfig(**sizes, **HEADS, num_local_experts=2)
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    load = partial(AutoModelForCausalLM.from_pretrained, tmp_path, dtype=torch.float32)

    def run(lite):
        with lite.rank_zero_first(), lite.init_module():
            model = load()
            if lite.global_rank == 1:
                model.model.layers[0].mlp.experts.down_proj.data.fill_(7.0)
        assert bool((model.model.layers[0].mlp.experts.down_proj == 7).all()) == (lite.global_rank == 1)
        return mapped_files(model), dict(lite.full_state_dict(lite.setup(model)))

    (first_files, first), (second_files, second) = on_ranks(run, strategy=strategy)
    assert first_files == second_files and len(first_files) == 1 and first_files != {0}
    assert_close([first, second], [dict(load().state_dict())] * 2)


def test_safetensors_of_any_dtype_and_size_pass_through_a_remote_file_system(tmp_path):
    weights = {
        "odd": torch.ones(3, dtype=torch.bfloat16),
        "empty": torch.ones(0, 2),
        "flag": torch.tensor(True),
        "strided": torch.arange(6.0, dtype=torch.float64).view(2, 3).T,
    }
    lite, url = LightningLite("cpu"), f"memory://{tmp_path}/weights.safetensors"
    lite.save(weights, tmp_path / "checkpoint")
    assert main(["export", str(tmp_path / "checkpoint"), url]) == 0
    assert_close(lite.load(url), weights)


@pytest.mark.parametrize(
    ("strategy", "devices", "build"),
    [slow("mesh:tensor=4", 4, llama), slow("fsdp", 2, lora), slow("mesh:context=2", 2, llama)],
)
def test_a_run_without_logits_resumes_and_publishes(tmp_path, strategy, devices, build):
    """The embedding is tied, and four ranks share two key-value heads."""

    def sgd(model):
        return torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.1, momentum=0.9)

    def run(lite, last_step):
        model = build()
        model, optimizer = lite.setup(model, sgd(model), keep_logits=False)
        filters = {"model": lambda name, _: ".default." in name} if build is lora else None
        saver = lite.autosave(tmp_path / "run", {"model": model, "sgd": optimizer}, 1, sharded=True, filter=filters)
        for _ in range(saver.steps, last_step):
            lite.backward(model(input_ids=tokens, labels=labels).loss)
            optimizer.step()
            optimizer.zero_grad()
            saver.step()
        lite.save_pretrained(model, tmp_path / "tuned")

    tokens = torch.arange(16).view(2, 8)
    labels = tokens.where(tokens > 2, -100)
    for last_step in (1, 3):
        on_ranks(run, last_step, strategy=strategy, devices=devices)
    plain = build()
    optimizer = sgd(plain)
    for _ in range(3):
        plain(input_ids=tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    plain.save_pretrained(tmp_path / "plain")
    assert_close(tensors_in(tmp_path / "tuned"), tensors_in(tmp_path / "plain"), 1e-5)
    assert configurations_in(tmp_path / "tuned") == configurations_in(tmp_path / "plain")
