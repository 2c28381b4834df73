"""Unchanged models whose sequences are split along the context axis, against one process."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lite import LightningLite
from lite.collectives.channel import Channel
from lite.errors import CollectiveError, MisconfigurationException
from lite.nested import map_leaves
from lite.strategies.mesh.context import ContextAxis
from tests.conformance import expert_models
from tests.conformance.mesh_loops import adamw, prepare, run_from, train, train_plainly
from tests.conformance.mesh_models import _SIZES, VOCABULARY, Encoder, bert, llama, phi, qwen, slow, slow_but, tokens
from tests.strict_nccl import strict_nccl
from tests.support import Cases, assert_close, on_ranks

_MISTRAL = transformers.MistralForCausalLM
_MIXTRAL = transformers.MixtralForCausalLM
_LFM = transformers.Lfm2ForCausalLM
MODELS = {"llama": llama, "qwen": qwen, "phi": phi, "encoder": Encoder}
MESHES = {
    "mesh:context=2": 2,
    "mesh:context=4": 4,
    "mesh:shard=2,context=2": 4,
    "mesh:replicate=2,context=2": 4,
    "mesh:context=2,tensor=2": 4,
    "mesh:context=2,pipeline=2": 4,
}


def long_tokens():
    """They give 11 inputs, which neither two ranks nor four divide."""
    return torch.cat([tokens(), tokens().flip(0)[:, :5]], 1)


def trained(build, lite):
    loader = lite.setup_dataloaders(DataLoader(long_tokens(), 2))
    return train(lite, *prepare(lite, build), loader=loader, in_one_call=True)


training = Cases({name: functools.partial(trained, build) for name, build in MODELS.items()})


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mesh", slow_but(MESHES, "mesh:context=2"))
def test_it_trains_as_one_process_does(mesh, name):
    expected = train_plainly(MODELS[name], data=long_tokens())
    for result in training.results(name, mesh, MESHES[mesh]):
        assert_close(result, expected, 1e-5)


# One batch of each kind


def batch_of(kind, length=11):
    inputs = torch.randint(VOCABULARY, (3, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(inputs)
    mask[0, :7] = mask[1, -3:] = 0
    if kind == "padded":
        return {"input_ids": inputs, "attention_mask": mask, "labels": inputs.where(mask.bool(), -100)}
    if kind == "packed":
        positions = torch.cat([torch.arange(4), torch.arange(length - 4)]).expand(3, -1)
        return {"input_ids": inputs, "position_ids": positions, "labels": inputs, "use_cache": False}
    return {"input_ids": inputs, "labels": inputs}


def recomputing(reentrant=False, **changes):
    model = llama(**changes)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


class Block(nn.Module):
    """It has three heads, a checkpoint of its own, and whatever `mix` does to the tokens."""

    def __init__(self, mix):
        super().__init__()
        self.projection = nn.Linear(12, 36)
        self.mix = mix

    def attend(self, hidden):
        query, key, value = self.projection(hidden).unflatten(-1, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)

    def forward(self, hidden):
        return hidden + self.mix(checkpoint(self.attend, hidden, use_reentrant=False))


class Own(nn.Module):
    """It works on the whole sequence between its blocks, also in place."""

    def __init__(self, make_mix=nn.Identity):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 12)
        self.blocks = nn.ModuleList(Block(make_mix()) for _ in range(3))

    def forward(self, input_ids, labels):
        first = self.blocks[0](self.embedding(input_ids))
        hidden = checkpoint(self.blocks[1], first, use_reentrant=False)
        hidden += first.cumsum(1) / 10
        return {"loss": self.blocks[2](hidden).square().mean(), "first": first}


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.transformer = nn.Transformer(16, 4, 2, 2, 24, 0.0, batch_first=True)

    def forward(self, input_ids, attention_mask, labels):
        source = self.embedding(input_ids)
        masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), attention_mask == 0)
        causal = torch.ones(9, 9, dtype=torch.bool).triu(1)
        output = self.transformer(source, source[:, :9], tgt_mask=causal, **masks)
        return {"loss": (output * source[:, 2:]).mean()}


def mixtral():
    return _MIXTRAL(transformers.MixtralConfig(**_SIZES, num_local_experts=4, output_router_logits=True))


BATCHES = {
    "padded": (llama, "padded"),
    "packed": (qwen, "packed"),
    "window": (lambda: _MISTRAL(transformers.MistralConfig(**_SIZES, sliding_window=3)), "plain"),
    "one_key_head": (functools.partial(llama, num_key_value_heads=1, output_hidden_states=True), "plain"),
    "recomputed": (recomputing, "plain"),
    "recomputed_padded": (recomputing, "padded"),
    "reentrant": (functools.partial(recomputing, True), "plain"),
    "bert": (bert, "padded"),
    "experts": (mixtral, "padded"),
    "own": (Own, "plain"),
    "translator": (Translator, "padded"),
}


def one_step(name, lite=None, **options):
    """The outputs, and the weights after a step."""
    build, kind = BATCHES[name]
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if lite is not None:
        model, optimizer = lite.setup(model, optimizer, **options)
    output = model(**batch_of(kind))
    (torch.Tensor.backward if lite is None else lite.backward)(output["loss"])
    optimizer.step()
    shown = {key: output[key] for key in ("loss", "first", "hidden_states", "aux_loss") if key in output}
    weights = dict(model.state_dict() if lite is None else lite.full_state_dict(model))
    return map_leaves(torch.Tensor.detach, shown), weights


steps = Cases({name: functools.partial(one_step, name) for name in BATCHES})
for model_name in ("padded", "recomputed", "experts"):
    steps.functions[f"{model_name}/without_logits"] = functools.partial(one_step, model_name, keep_logits=False)


@pytest.mark.parametrize("name", steps)
@pytest.mark.parametrize("mesh", slow_but(["mesh:context=2", "mesh:context=4"], "mesh:context=2"))
def test_a_batch_gives_what_it_gives_on_one_process(mesh, name):
    for result in steps.results(name, mesh, MESHES[mesh]):
        assert_close(result, one_step(name.partition("/")[0]), 1e-5)


# Refusals and evaluation


class Convolution(nn.Conv1d):
    def __init__(self):
        super().__init__(12, 12, 3, padding=1)

    def forward(self, hidden):
        return super().forward(hidden.mT).mT


class Recurrence(nn.Module):
    def forward(self, hidden):
        return hidden.cumsum(1)


class LateScale(nn.Module):
    """It does nothing to a short sequence."""

    def forward(self, hidden):
        return hidden * (1 + torch.arange(hidden.shape[1]) // 11).unsqueeze(-1)


class SideLoss(nn.Module):
    def forward(self, hidden):
        self.loss = hidden.mean(1).square().sum()
        return hidden


class Noise(nn.Module):
    def forward(self, hidden):
        return hidden + torch.randn_like(hidden)


REFUSED = {
    "convolution": (functools.partial(Own, Convolution), r"blocks\.0\.mix \(Convolution\)"),
    "recurrence": (functools.partial(Own, Recurrence), r"blocks\.0\.mix \(Recurrence\)"),
    "late_scale": (functools.partial(Own, LateScale), r"blocks\.0\.mix \(LateScale\)"),
    "side_loss": (functools.partial(Own, SideLoss), r"blocks\.0 \(Block\)"),
    "noise": (functools.partial(Own, Noise), r"blocks\.0\.mix \(Noise\)"),
    "eager": (functools.partial(llama, attn_implementation="eager"), r"layers\.0\.self_attn .*'sdpa'"),
    "lfm": (lambda: _LFM(transformers.Lfm2Config(**_SIZES, layer_types=["full_attention", "conv"])), r"1\.conv"),
}
checks = Cases()


def refused(build, pattern, lite):
    model = lite.setup(build())
    with pytest.raises(MisconfigurationException, match=pattern):
        for length in (11, 14):
            model(**batch_of("plain", length))


checks.functions |= {name: functools.partial(refused, *case) for name, case in REFUSED.items()}


class NewShapes(TorchDispatchMode):
    """Collects the last two sizes of the tensors that have memory."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and 0 not in result.stride()[-2:]:
            self.shapes.add(result.shape[-2:])
        return result


def with_plain_copy(lite, build=llama):
    torch.manual_seed(0)
    plain = build().eval()
    torch.manual_seed(0)
    return lite.setup(build().eval()), plain


@checks.add
def evaluation(lite):
    model, plain = with_plain_copy(lite)
    batch = batch_of("padded")
    for mode in (torch.no_grad, torch.inference_mode):
        for use_cache in (True, False):
            with mode():
                assert_close(model(**batch, use_cache=use_cache).logits, plain(**batch).logits, 1e-5)
    model, plain = with_plain_copy(lite, Encoder)
    with torch.no_grad():
        assert_close(model(batch["input_ids"]), plain(batch["input_ids"]), 1e-5)


@checks.add
def generation(lite):
    model, plain = with_plain_copy(lite)
    prompt = batch_of("plain")["input_ids"]
    expected = plain.generate(prompt, max_new_tokens=3)
    for use_cache in (True, False):
        assert_close(model.generate(prompt, max_new_tokens=3, use_cache=use_cache), expected)
    left_padded = {"input_ids": prompt[::2], "attention_mask": batch_of("padded")["attention_mask"][::2]}
    assert_close(*(each.generate(**left_padded, max_new_tokens=2) for each in (model, plain)))
    with lite.whole_weights(model):
        if lite.global_rank == 0:
            assert_close(model.generate(prompt, max_new_tokens=3, use_cache=False), expected)
    with pytest.raises(MisconfigurationException, match="cache is empty"):
        model(prompt).cache.get_seq_length()


@checks.add
def gradient_of_the_input(lite):
    inputs = torch.randn(2, 11, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    losses = [model(inputs_embeds=inputs).logits.square().mean() for model in with_plain_copy(lite)]
    assert_close(*(torch.autograd.grad(loss, inputs)[0] for loss in losses), 1e-5)


@checks.add
def transformers_checkpointing_stays_on(lite):
    plain = recomputing()
    calls = []
    model = lite.setup(plain)
    model(**batch_of("plain"))
    plain.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: calls.append(args[0].shape[1]))
    lite.backward(model(**batch_of("plain", 10)).loss)
    assert calls == [5, 5]


@checks.add
def tokens_get_masks_of_their_own(lite):
    model = lite.setup(nn.Sequential(*(nn.Sequential(nn.LayerNorm(64), nn.Dropout()) for _ in range(2))))
    first, second = (model(torch.arange(64.0).expand(1, 8, 64)) == 0).chunk(2, 1)
    assert not torch.equal(first, second)


@checks.add
def no_rank_builds_the_whole_mask(lite):
    model = lite.setup(llama())
    batch = batch_of("padded", 40)
    model(**batch)  # its trial computes all tokens
    with NewShapes() as made:
        lite.backward(model(**batch).loss)
    assert (20, 40) in made.shapes and (40, 40) not in made.shapes


@checks.add
def a_steady_step_sends_no_more_than_it_must(lite):
    model = lite.setup(llama(), keep_logits=False)
    for _ in range(5):
        with (
            mock.patch.object(Channel, "meet", autospec=True, side_effect=Channel.meet) as meet,
            mock.patch.object(ContextAxis, "send", autospec=True, side_effect=ContextAxis.send) as send,
        ):
            lite.backward(model(**batch_of("plain")).loss)
    assert meet.call_count == 1  # it compares the ranks' inputs
    assert send.call_count == 2 * 4 + 3  # two blocks, the loss both ways, and the embedding's gradient


@checks.add
def code_outside_the_blocks_gets_the_whole_mask(lite):
    def hide_a_key(block, args, kwargs):
        kwargs["attention_mask"][:, :, 9:, 8] = False

    def build():
        model = llama()
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
        return model

    assert_close(*(model(**batch_of("padded")).logits for model in with_plain_copy(lite, build)), 1e-5)


@pytest.mark.parametrize("name", checks)
def test_it_is_right_or_refused(name):
    checks.results(name, "mesh:context=2", 2)


# With the rest of Lite

DROPPING = [functools.partial(recomputing, attention_dropout=0.3), functools.partial(Encoder, 0.3)]


@pytest.mark.parametrize("mesh", slow_but(["mesh:context=2", "mesh:context=2,tensor=2"], "mesh:context=2"))
def test_reproducible_dropout_is_that_of_one_process(mesh):
    def run(lite):
        """A job's second loader gives other draws than its first, so one process must train both models too."""
        return [trained(build, lite) for build in DROPPING]

    expected = LightningLite(accelerator="cpu", reproducible=True).launch(run)
    for result in on_ranks(run, strategy=mesh, devices=MESHES[mesh], reproducible=True):
        assert_close(result, expected, 1e-5)


@pytest.mark.parametrize(
    "mesh", slow_but(["mesh:context=2", "mesh:shard=2,context=2", "mesh:context=2,pipeline=2"], "mesh:context=2")
)
def test_it_keeps_to_nccls_rules(mesh):
    def run(lite):
        """Without a mask the ranks swap heads, and with one they gather keys."""
        return trained(recomputing, lite), trained_on_lengths(lite, llama)

    with strict_nccl() as launches:
        results = on_ranks(run, strategy=mesh, devices=MESHES[mesh])
    assert len(launches) == MESHES[mesh]
    on_lengths = LightningLite(accelerator="cpu").launch(trained_on_lengths, llama)
    assert_close(results[0], (train_plainly(llama, data=long_tokens()), on_lengths), 1e-5)


def one_rank_reads_an_output(lite):
    plain = llama()
    model = lite.setup(plain)
    model(**batch_of("plain"))
    if lite.global_rank == 0:
        plain.model.layers[0].register_forward_hook(lambda block, args, output: print(output.norm()))
    model(**batch_of("plain"))


def batches_differ(lite):
    lite.setup(llama())(batch_of("plain")["input_ids"].roll(lite.global_rank, 1))


def copies_differ(lite):
    model, optimizer = prepare(lite, llama)
    model.model.norm.weight.to_local().detach().add_(lite.global_rank == 3)
    train(lite, model, optimizer)


@pytest.mark.parametrize(
    ("run", "mesh", "cause"),
    [
        pytest.param(one_rank_reads_an_output, "mesh:context=2", "rank 0: .*hidden states of model", marks=slow),
        (batches_differ, "mesh:context=2", "different values for its argument"),
        pytest.param(copies_differ, "mesh:replicate=2,context=2", r"weight `model\.norm\.weight\[8:16", marks=slow),
    ],
)
def test_ranks_that_part_ways_get_an_error(run, mesh, cause):
    with pytest.raises(CollectiveError, match=cause):
        on_ranks(run, strategy=mesh, devices=MESHES[mesh])


@slow
@pytest.mark.parametrize("before_setup", [True, False])
def test_a_compiled_model(before_setup):
    def run(lite):
        torch.manual_seed(0)
        plain = llama()
        optimizer = torch.optim.SGD(plain.parameters(), 0.1)
        compiled = functools.partial(torch.compile, backend="aot_eager")
        model, optimizer = lite.setup(compiled(plain) if before_setup else plain, optimizer)
        lite.backward((model if before_setup else compiled(model))(**batch_of("padded")).loss)
        optimizer.step()
        return dict(lite.full_state_dict(model))

    assert_close(on_ranks(run, strategy="mesh:context=2")[0], one_step("padded")[1], 1e-5)


@slow
def test_lora():
    from peft import LoraConfig, get_peft_model

    def build():
        return get_peft_model(recomputing(), LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

    for weights, _ in on_ranks(functools.partial(trained, build), strategy="mesh:context=2"):
        assert_close(weights, train_plainly(build, data=long_tokens())[0], 1e-5)


@pytest.mark.parametrize("build", slow_but([expert_models.mixtral, expert_models.qwen_moe], expert_models.mixtral))
def test_with_spread_experts_and_a_filler_batch(build):
    with strict_nccl():
        results = on_ranks(
            functools.partial(expert_models.trained, build), strategy="mesh:context=2,expert=2", devices=4
        )
    assert_close(results, [expert_models.train_plainly(build)] * 4, 1e-5)


def padded(rows):
    inputs = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": inputs, "attention_mask": (inputs > 0).long(), "labels": inputs.where(inputs > 0, -100)}


def trained_on_lengths(lite, build):
    torch.manual_seed(0)
    model = build()
    model, optimizer = lite.setup(model, torch.optim.SGD(model.parameters(), 0.1), keep_logits=False)
    rows = [torch.arange(2 + index * 5 % 13) + 1 for index in range(19)]
    loader = lite.setup_dataloaders(DataLoader(rows, 2, collate_fn=padded))
    for window in lite.accumulate(loader, samples=8, lengths=list(map(len, rows))):
        lite.forward_backward(window, lambda batch: model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    return dict(lite.full_state_dict(model))


@pytest.mark.parametrize(
    "mesh",
    slow_but(f"mesh:context=2,{other}" for other in ("shard=2", "tensor=2", "pipeline=2", "expert=2", "expert=4")),
)
def test_batches_of_other_lengths_on_each_shard(mesh):
    # A balancing loss would depend on how the samples are grouped.
    build = functools.partial(expert_models.mixtral, output_router_logits=False) if "expert" in mesh else llama
    expected = LightningLite(accelerator="cpu").launch(trained_on_lengths, build)
    for weights in on_ranks(trained_on_lengths, build, strategy=mesh, devices=4):
        assert_close(weights, expected, 1e-5)


@slow
def test_a_checkpoint_opens_on_another_mesh(tmp_path):
    expected, _ = train_plainly(qwen, adamw)
    on_ranks(run_from, None, tmp_path, strategy="mesh:shard=2,context=2", devices=4)
    results = on_ranks(run_from, tmp_path / "shards", tmp_path / "tensor", strategy="mesh:tensor=2")
    results += on_ranks(run_from, tmp_path / "whole.pt", None, strategy="mesh:context=2")
    for weights in results:
        assert_close(weights, expected, 1e-5)
