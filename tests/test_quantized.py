"""QLoRA and 8-bit optimizers, with the real bitsandbytes and torchao, against plain PyTorch in one process."""

import copy
import functools
import tempfile
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from peft.utils.integrations import dequantize_bnb_weight
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Qwen2Config, Qwen2ForCausalLM

from lite import LightningLite, MisconfigurationException
from lite.errors import CollectiveError
from lite.strategies import MeshStrategy
from tests.conformance.mesh_models import VOCABULARY, tokens
from tests.conformance.plain import Plain
from tests.support import Cases, assert_close, on_ranks

bnb = pytest.importorskip("bitsandbytes")
torchao_optim = pytest.importorskip("torchao.optim")
to_nf4 = pytest.importorskip("torchao.quantization").to_nf4

BATCHES = torch.arange(4 * 4 * 128.0).sin().view(4, 4, 128)
ADAPTERS = {"model": lambda name, _: "lora_" in name}
cases = Cases()


@pytest.fixture(autouse=True)
def uncompiled_steps():
    """torchao compiles its step, which takes minutes."""
    with torch.compiler.set_stance("force_eager"):
        yield


class Block(nn.Module):
    def __init__(self, make_base):
        super().__init__()
        self.base = make_base().requires_grad_(False)
        self.lora_a = nn.Linear(128, 4, bias=False)
        self.lora_b = nn.Linear(4, 128, bias=False)

    def forward(self, hidden):
        return (self.base(hidden) + self.lora_b(self.lora_a(hidden))).tanh()


def linear_4bit(storage=torch.uint8):
    layer = bnb.nn.Linear4bit(128, 128, quant_type="nf4", quant_storage=storage).to("cpu")
    layer.support_avx512bf16_for_cpu = False  # or plain evaluation would round the scales
    return layer


def linear_int8():
    return bnb.nn.Linear8bitLt(128, 128, has_fp16_weights=False).to("cpu")


def linear_nf4():
    layer = nn.Linear(128, 128, bias=False)
    layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 64, 16), requires_grad=False)
    return layer


def adapted(make_base, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(Block(make_base), Block(make_base))


def dense(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128))


def set_up(lite, model, make_optimizer=torch.optim.SGD):
    options = {"momentum": 0.9, "lr": 0.5} if make_optimizer is torch.optim.SGD else {"lr": 0.01}
    model, optimizer = lite.setup(model, make_optimizer(model.parameters(), **options))
    return {"model": model, "optimizer": optimizer}


def train(lite, state, batches):
    """Returns the model's output afterwards."""
    for batch in batches:
        own = batch.chunk(lite.world_size)[lite.global_rank]
        lite.backward((state["model"](own) - own).square().mean(), model=state["model"])
        state["optimizer"].step()
        state["optimizer"].zero_grad()
    with torch.no_grad():
        return state["model"](BATCHES[0])


def shared_folder(lite):
    return Path(lite.broadcast(tempfile.mkdtemp(dir=ROOT[0]) if lite.is_global_zero else None))


ROOT = []


@pytest.fixture(scope="module", autouse=True)
def root(tmp_path_factory):
    ROOT[:] = [tmp_path_factory.mktemp("quantized")]


def held_bytes(model):
    return sum(getattr(weight, "to_local", weight.detach)().nbytes for weight in model.parameters())


def trains_and_resumes(build, make_optimizer, tolerance, lite):
    """The resumed model is built from other values, so all must come from the checkpoint."""
    expected = train(Plain(), set_up(Plain(), build(), make_optimizer), BATCHES)
    folder = shared_folder(lite)
    state = set_up(lite, build(), make_optimizer)
    train(lite, state, BATCHES[:2])
    for sharded in (False, True):
        lite.save(state, folder / f"{sharded}.ckpt", sharded=sharded)
    found = train(lite, state, BATCHES[2:])
    assert_close(found, expected, tolerance)
    assert (found - build()(BATCHES[0])).abs().max() > 10 * tolerance
    for sharded in (False, True):
        resumed = set_up(lite, build(seed=1), make_optimizer)
        lite.load(folder / f"{sharded}.ckpt", resumed)
        assert_close(train(lite, resumed, BATCHES[2:]), found)
    return folder, found


RUNS = {
    "4bit": (functools.partial(adapted, linear_4bit), torch.optim.SGD, 1e-5),
    "4bit_in_floats": (functools.partial(adapted, lambda: linear_4bit(torch.float32)), torch.optim.SGD, 1e-5),
    "int8": (functools.partial(adapted, linear_int8), torch.optim.SGD, 0.02),  # it rounds its inputs too
    "nf4": (functools.partial(adapted, linear_nf4), torch.optim.SGD, 1e-5),
    # A gradient's last bit can change a code of the state.
    "bitsandbytes_adamw": (dense, bnb.optim.AdamW8bit, 5e-3),
    "torchao_adamw": (dense, torchao_optim.AdamW8bit, 5e-3),
}
runs = Cases({name: functools.partial(trains_and_resumes, *run) for name, run in RUNS.items()})


@pytest.mark.parametrize(
    ("strategy", "name"),
    [
        *(("fsdp", name) for name in RUNS),
        *(pytest.param("ddp", name, marks=pytest.mark.slow) for name in RUNS),
        pytest.param("deepspeed_stage_2", "nf4", marks=pytest.mark.slow),
        *(pytest.param("deepspeed_stage_3", name, marks=pytest.mark.slow) for name in ("4bit", "nf4")),
        *(pytest.param("ddp_sharded", name, marks=pytest.mark.slow) for name in ("4bit", "nf4", "bitsandbytes_adamw")),
    ],
)
def test_it_trains_as_one_process_does_and_resumes_exactly(strategy, name):
    folder, found = runs.results(name, strategy)[0]
    build, make_optimizer, tolerance = RUNS[name]
    lite = LightningLite(accelerator="cpu")
    for sharded in (False, True):
        state = set_up(lite, build(seed=1), make_optimizer)
        lite.load(folder / f"{sharded}.ckpt", state)
        assert_close(train(lite, state, BATCHES[2:]), found, tolerance)


@cases.add
def each_rank_holds_half(lite):
    for make_base in (linear_4bit, functools.partial(linear_4bit, torch.bfloat16), linear_nf4):
        model = lite.setup(adapted(make_base))
        assert held_bytes(model[0].base) < 0.6 * 128 * 128 / 2 + 512


@cases.add
def peft_can_dequantize_a_gathered_weight(lite):
    found = []
    model = adapted(linear_4bit)
    expected = dequantize_bnb_weight(model[0].base.weight)
    model[0].base.register_forward_hook(lambda layer, *_: found.append(dequantize_bnb_weight(layer.weight)))
    lite.setup(model)(BATCHES[0])
    assert_close(found, [expected])


@cases.add
def the_full_state_has_plain_nf4_weights(lite):
    plain = adapted(linear_nf4, seed=1)
    plain.load_state_dict(lite.full_state_dict(lite.setup(adapted(linear_nf4))))
    assert_close(plain(BATCHES[0]), adapted(linear_nf4)(BATCHES[0]))


@cases.add
def a_checkpoint_of_one_process_opens(lite):
    for name in ("nf4", "4bit_in_floats", "torchao_adamw", "bitsandbytes_adamw"):
        build, make_optimizer, tolerance = RUNS[name]
        plain = set_up(Plain(), build(), make_optimizer)
        train(Plain(), plain, BATCHES[:2])
        path = shared_folder(lite) / "plain.pt"
        if lite.is_global_zero:
            torch.save({key: value.state_dict() for key, value in plain.items()}, path)
        lite.barrier()
        state = set_up(lite, build(seed=1), make_optimizer)
        lite.load(path, state)
        assert_close(train(lite, state, BATCHES[2:]), train(Plain(), plain, BATCHES[2:]), tolerance)


@cases.add
def ranks_that_quantized_other_values_are_refused(lite):
    with pytest.raises(CollectiveError, match=r"0\.base\.weight .* quantized from values"):
        lite.setup(adapted(linear_4bit, seed=lite.global_rank))


@cases.add
def a_checkpoint_of_96a2be3_opens(lite):
    """That version kept packed floats and NF4 tensors as they were. It saved the output after two more steps too."""
    torch.manual_seed(0)
    state = set_up(lite, nn.Sequential(Block(lambda: linear_4bit(torch.float32)), Block(linear_nf4)))
    rest = lite.load(Path(__file__).parent / "checkpoint/fixtures/quantized-96a2be3.ckpt", state)
    assert_close(train(lite, state, BATCHES[2:]), rest["output"], 1e-5)


@pytest.mark.parametrize("name", cases)
def test_under_fsdp(name):
    cases.results(name, "fsdp")


@pytest.mark.slow
def test_the_tensor_axis_refuses_a_4bit_layer():
    strategy = MeshStrategy(tensor=2, tensor_plan={"*.base": "colwise_gather_output"})
    with pytest.raises(MisconfigurationException, match="Linear4bit that the tensor axis cannot split"):
        on_ranks(lambda lite: lite.setup(adapted(linear_4bit)), strategy=strategy)


@pytest.mark.slow
@pytest.mark.parametrize("make_base", [linear_4bit, linear_nf4])
def test_a_pipeline_trains_on_4bit_weights(make_base):
    def run(lite):
        model, optimizer = set_up(lite, adapted(make_base)).values()
        for window in lite.accumulate(lite.setup_dataloaders(DataLoader(BATCHES.flatten(0, 1), 4)), 1):
            lite.forward_backward(window, lambda batch: (model(batch) - batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return model(BATCHES[0])

    expected = train(Plain(), set_up(Plain(), adapted(make_base)), BATCHES)
    assert_close(on_ranks(run, strategy="mesh:pipeline=2")[0], expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("make_base", [linear_4bit, linear_nf4])
def test_a_mixed_precision_under_fsdp(make_base):
    def run(lite):
        return train(lite, set_up(lite, adapted(make_base)), BATCHES)

    assert_close(on_ranks(run, strategy="fsdp", precision="bf16-mixed")[0], run(Plain()), 0.05)


def test_a_true_precision_leaves_packed_floats_alone():
    lite = LightningLite(accelerator="cpu", precision="bf16-true")
    model = lite.setup(adapted(lambda: linear_4bit(torch.float32)))
    assert_close(model(BATCHES[0]).float(), adapted(linear_4bit)(BATCHES[0]), 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "make_optimizer"),
    [("deepspeed_stage_2", bnb.optim.AdamW8bit), ("ddp_sharded", torchao_optim.AdamW8bit)],
)
def test_an_engine_that_cannot_hold_8bit_state_refuses_it(strategy, make_optimizer):
    with pytest.raises(MisconfigurationException, match="AdamW8bit"):
        on_ranks(lambda lite: set_up(lite, dense(), make_optimizer), strategy=strategy)


# As users get it


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Qwen2's attention has biases, which a 4-bit layer converts in its forward."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    folder = tmp_path_factory.mktemp("pretrained")
    Qwen2ForCausalLM(Qwen2Config(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)).save_pretrained(folder)
    return folder


def qlora(lite, pretrained, storage=torch.uint8, compute=torch.float32):
    quantization = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage=storage,
        bnb_4bit_compute_dtype=compute,
    )
    with lite.init_module():
        model = AutoModelForCausalLM.from_pretrained(pretrained, quantization_config=quantization)
        model = prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    if isinstance(lite, Plain):
        for layer in model.modules():
            layer.support_avx512bf16_for_cpu = False
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    model, optimizer = lite.setup(model.train(), torch.optim.SGD(trained, lr=0.5, momentum=0.9))
    return {"model": model, "optimizer": optimizer}


def finetune(lite, state, steps, saver=None):
    """Returns the logits afterwards."""
    model = state["model"].train()
    batch = tokens(2).chunk(lite.world_size)[lite.global_rank]
    for _ in range(steps):
        lite.backward(model(input_ids=batch, labels=batch, use_cache=False).loss)
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        if saver is not None:
            saver.step()
    with torch.no_grad():
        return model.eval()(input_ids=tokens(2)).logits


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "devices", "filters"), [("auto", 1, None), ("fsdp", 2, ADAPTERS)])
def test_qlora_resumes_by_autosave(strategy, devices, filters, pretrained, tmp_path):
    def run(lite, folder, last_step):
        state = qlora(lite, pretrained, torch.bfloat16)
        saver = lite.autosave(tmp_path / folder, state, 1, filter=filters)
        return saver.steps, finetune(lite, state, last_step - saver.steps, saver)

    def launch(*args):
        if devices == 1:
            return LightningLite(accelerator="cpu").launch(run, *args)
        return on_ranks(run, *args, strategy=strategy)[0]

    _, unbroken = launch("unbroken", 3)
    assert_close(unbroken, finetune(Plain(), qlora(Plain(), pretrained), 3), 1e-4)
    launch("broken", 2)
    assert_close(launch("broken", 3), (2, unbroken))
    saved = torch.load(tmp_path / "broken/step-000000003.ckpt")["model"]
    assert all("lora_" in name for name in saved) == (filters is not None)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_qlora_generates_and_merges(strategy, pretrained):
    def run(lite):
        state = qlora(lite, pretrained, compute=torch.bfloat16)
        trained = finetune(lite, state, 2)
        generated = state["model"].generate(input_ids=tokens(2), max_new_tokens=2, do_sample=False)
        with lite.whole_weights(state["model"]):
            if lite.is_global_zero:
                state["model"].merge_and_unload()
        if not lite.is_global_zero:  # it has rank 0's merged weights
            state["model"].base_model.disable_adapter_layers()
        return trained, generated, finetune(lite, state, 0)

    first, second = on_ranks(run, strategy=strategy)
    assert_close(first, run(Plain()), 0.02)
    assert_close(second, first)


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("deepspeed_stage_3", marks=pytest.mark.slow)])
def test_a_filter_does_not_lose_what_changes(strategy, tmp_path):
    def run(lite, steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        model[:2].requires_grad_(False)
        model, optimizer = lite.setup(model, torch.optim.SGD(model[2].parameters(), 0.1))
        state = {"model": model, "optimizer": optimizer}
        saver = lite.autosave(tmp_path, state, 1, filter={"model": lambda name, _: name.startswith("2.")})
        resumed = copy.deepcopy(lite.full_state_dict(model))
        for _ in range(steps):
            lite.backward(model(torch.randn(3, 4)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            with lite.whole_weights(model), torch.no_grad():
                model[0].bias[-1] += 1  # a frozen weight, of which only the last rank's part changes
            saver.step()
        return resumed, lite.full_state_dict(model)

    _, trained = on_ranks(run, 2, strategy=strategy)[0]
    assert_close(on_ranks(run, 0, strategy=strategy)[0][0], trained)
    saved = torch.load(tmp_path / "step-000000002.ckpt")["model"]
    assert trained.keys() - saved.keys() == {"0.weight", "1.weight", "1.bias"}


def test_a_filter_drops_nf4_weights(tmp_path):
    def run(lite):
        lite.autosave(tmp_path, set_up(lite, adapted(linear_nf4)), 1, filter=ADAPTERS).save()

    LightningLite(accelerator="cpu").launch(run)
    assert all("lora_" in name for name in torch.load(tmp_path / "step-000000000.ckpt")["model"])


def test_a_filter_must_keep_what_a_resume_needs(tmp_path):
    def run(lite, filters):
        saver = lite.autosave(tmp_path, set_up(lite, adapted(linear_4bit)), 1, filter=filters)
        saver.save()

    def launch(filters):
        LightningLite(accelerator="cpu").launch(run, filters)

    with pytest.raises(MisconfigurationException, match=r"drops model\.0\.lora_b\.weight, which trains"):
        launch({"model": lambda name, _: "lora_a" in name})
    with pytest.raises(MisconfigurationException, match="no model"):
        launch({"optimizer": lambda name, _: True})
    launch(ADAPTERS)
    with pytest.raises(MisconfigurationException, match=r"no value for 0\.base\.bias"):
        launch({"model": lambda name, _: "lora_" in name or "bias" in name})
