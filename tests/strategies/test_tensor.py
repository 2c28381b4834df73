"""The tensor axis: plans, what is refused, and all that a script may do with a split model."""

import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lite import LightningLite, MisconfigurationException
from lite.errors import CollectiveError
from lite.strategies import MeshStrategy
from tests.conformance.mesh_loops import muon, prepare, train, train_plainly
from tests.conformance.mesh_models import (
    VOCABULARY,
    Encoder,
    bert,
    llama,
    logits_of,
    loss_of,
    qwen,
    slow,
    slow_but,
    tokens,
)
from tests.conformance.plain import Plain
from tests.strategies.test_pipeline import gpt2
from tests.support import Cases, assert_close, on_ranks

_VIT = transformers.ViTModel
_T5 = transformers.T5ForConditionalGeneration
_ROBERTA = transformers.RobertaModel
MLP_PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
ATTENTION_PLAN = {"blocks.*.[qkv]": "colwise", "blocks.*.out": "rowwise"}


class MLP(nn.Module):
    def __init__(self, between=nn.GELU, width=12):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up = nn.Linear(8, width)
        self.between = between()
        self.down = nn.Linear(width, 8)

    def forward(self, hidden):
        return hidden + self.down(self.between(self.up(self.norm(hidden))))


class Attention(nn.Module):
    """Split, its reshapes would run without error, and make twice as many heads of half the width."""

    def __init__(self, n_head=2):
        super().__init__()
        self.n_head = n_head
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, hidden):
        projected = [layer(hidden) for layer in (self.q, self.k, self.v)]
        heads = [part.unflatten(-1, (self.n_head, -1)).transpose(1, 2) for part in projected]
        return hidden + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Net(nn.Module):
    def __init__(self, block=MLP, tied=False):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.blocks = nn.ModuleList(block() for _ in range(2))
        self.head = nn.Linear(8, VOCABULARY)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, batch):
        hidden = self.embedding(batch)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def net_with(between):
    return Net(functools.partial(MLP, between))


def with_learned_activations():
    class OwnMLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.up_proj, self.act_fn, self.down_proj = nn.Linear(16, 8), nn.PReLU(), nn.Linear(8, 16)

        def forward(self, hidden):
            return self.down_proj(self.act_fn(self.up_proj(hidden)))

    model = llama(num_hidden_layers=1)
    model.model.layers[0].mlp = OwnMLP()
    return model


class Normalizing(nn.Module):
    def forward(self, hidden):
        return F.layer_norm(hidden, hidden.shape[-1:])


class DropsItsInputLate(MLP):
    def forward(self, hidden):
        features = self.up(hidden)
        return F.dropout(hidden, 0.5, self.training) + self.down(features)


class InHalfPrecision(nn.Module):
    def forward(self, hidden):
        return hidden.bfloat16()


class SequenceToSequence(nn.Module):
    def __init__(self, **changes):
        super().__init__()
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4, "vocab_size": VOCABULARY}
        options = {"dropout_rate": 0.0, "decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"}
        self.t5 = _T5(transformers.T5Config(**sizes | options | changes))

    def forward(self, batch):
        return self.t5(input_ids=batch[:, 1:], attention_mask=batch[:, 1:] > 9, decoder_input_ids=batch).logits


def with_lora(**changes):
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj", "down_proj", "lm_head"], init_lora_weights=False)
    return get_peft_model(llama(**changes), config)


SUMMED = {"blocks.*.between.weight": "replicated_with_grad_allreduce"}
VOCABULARY_PLAN = {"embedding": "rowwise", "head": "colwise_gather_output"}
SEQUENCE_PLAN = {
    "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
    "blocks.*.norm": SequenceParallel(),
    "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
    "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
    "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
}
RIGHT = {
    "names_of_styles": (Net, MLP_PLAN),
    "torchs_styles": (Net, {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}),
    "sequence_parallel": (Net, SEQUENCE_PLAN),
    "tied_vocabulary": (functools.partial(Net, tied=True), MLP_PLAN | VOCABULARY_PLAN),
    "fixed_number_of_heads": (functools.partial(Net, Attention), ATTENTION_PLAN | {"blocks.*.n_head": "divide"}),
    "whole_weight_on_split_features": (functools.partial(net_with, nn.PReLU), MLP_PLAN | SUMMED),
    "in_place_activation": (functools.partial(net_with, functools.partial(nn.ReLU, inplace=True)), MLP_PLAN),
    "positions_first": (functools.partial(Encoder, batch_first=False), None),
    "attention_weights_among_the_results": (functools.partial(llama, attn_implementation="eager"), None),
    "lora": (with_lora, None),
    "one_key_value_head": (functools.partial(qwen, num_key_value_heads=1, attention_bias=True), None),
    "one_key_value_head_with_lora": (
        functools.partial(with_lora, num_key_value_heads=1, attn_implementation="eager"),
        None,
    ),
    "t5": (SequenceToSequence, None),
    "bert": (bert, None),
    "gpt2": (gpt2, None),
    "an_addition_to_the_own_plan": (
        with_learned_activations,
        {"model.layers.*.mlp.act_fn": "replicated_with_grad_allreduce"},
    ),
}
MESHES = {"mesh:tensor=2": 2, "mesh:shard=2,tensor=2": 4}


def trained(build, plan, lite):
    lite.strategy.tensor_plan = plan
    return train(lite, *prepare(lite, build))


cases = Cases({name: functools.partial(trained, *entry) for name, entry in RIGHT.items()})
CHECKS = []


def case(function):
    """A case with the model's own plan. It asserts for itself."""

    def with_own_plan(lite):
        lite.strategy.tensor_plan = None
        function(lite)

    cases.functions[function.__name__] = with_own_plan
    CHECKS.append(function.__name__)


def plain(build):
    torch.manual_seed(0)
    return build()


@case
def each_rank_holds_its_share(lite):
    model, _ = prepare(lite, llama)
    held = sum(getattr(weight, "to_local", weight.detach)().numel() for weight in model.parameters())
    assert held <= 1.1 * sum(weight.numel() for weight in model.parameters()) / lite.world_size


@case
def generation_and_evaluation(lite):
    for build in (llama, Encoder):
        model, _ = prepare(lite, build)
        expected = plain(build).eval()
        with torch.inference_mode():
            logits = logits_of(model.eval(), tokens(3))
            assert type(logits) is torch.Tensor
            assert_close(logits, logits_of(expected, tokens(3)), 1e-5)
    model, _ = prepare(lite, qwen)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert_close(model.generate(tokens(2), **options), plain(qwen).generate(tokens(2), **options))


@case
def whole_weights_give_the_plain_model(lite):
    for build in (qwen, Encoder):
        model, _ = prepare(lite, build)
        expected = plain(build)
        lite.backward(loss_of(model, tokens(2)))
        loss_of(expected, tokens(2)).backward()
        with lite.whole_weights(model), torch.no_grad():
            for weight, other in zip(model.parameters(), expected.parameters(), strict=True):
                assert_close(weight.grad, other.grad, 1e-5)
                weight.mul_(0.5)
                other.mul_(0.5)
            if lite.is_global_zero:
                assert_close(loss_of(copy.deepcopy(model), tokens(2)), loss_of(expected, tokens(2)), 1e-6)
        assert_close(loss_of(model, tokens(2)), loss_of(expected, tokens(2)), 1e-5)


@case
def torchs_functions_on_split_weights(lite):
    model, _ = prepare(lite, qwen)
    expected = plain(qwen)
    seen = []
    model.model.layers[0].mlp.down_proj.weight.register_hook(lambda gradient: seen.append(gradient.shape))
    lite.backward(loss_of(model, tokens(2)))
    loss_of(expected, tokens(2)).backward()
    assert seen == [(16, 24)]
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, expected)]
    assert_close(float(norms[0]), float(norms[1]), 1e-5)
    for weight, other in zip(model.parameters(), expected.parameters(), strict=True):
        assert_close(weight.grad.tolist(), other.grad.tolist(), 1e-6)
        assert_close(weight.norm().item(), other.norm().item(), 1e-5)


@case
def a_method_initializes_split_weights(lite):
    class Initialized(Net):
        def initialize(self):
            nn.init.trunc_normal_(self.embedding.weight, std=0.5)
            nn.init.normal_(self.blocks[0].up.weight)
            self.head.weight.data.mul_(2)
            return self.head(self.embedding(tokens(2))).detach()

    lite.strategy.tensor_plan = MLP_PLAN | VOCABULARY_PLAN
    model, _ = prepare(lite, Initialized)
    expected = plain(Initialized)
    outputs = []
    for each in (model, expected):
        torch.manual_seed(1)
        outputs.append(each.initialize())
    assert_close(*outputs, 1e-5)
    assert_close(dict(lite.full_state_dict(model)), dict(expected.state_dict()))


@case
def attention_with_masks_and_weights(lite):
    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 4, kdim=6, vdim=6)

        def forward(self, *args, **kwargs):
            return self.attention(*args, **kwargs)

    lite.strategy.tensor_plan = {"attention": "colwise"}
    model, _ = prepare(lite, Caller)
    query, memory = torch.randn(3, 2, 8), torch.randn(5, 2, 6)
    masks = {"attn_mask": torch.randn(8, 3, 5), "key_padding_mask": torch.randn(2, 5)}
    assert_close(model(query, memory, memory, **masks), plain(Caller)(query, memory, memory, **masks), 1e-6)


@case
def dropout_agrees_on_whole_activations_only(lite):
    lite.strategy.tensor_plan = MLP_PLAN
    model, _ = prepare(lite, lambda: net_with(nn.Dropout))
    masks = []
    model.blocks[0].between.register_forward_hook(lambda layer, args, output: masks.append(output == 0))
    torch.manual_seed(lite.global_rank)
    output = F.dropout(model(tokens(2)))
    outputs = lite.all_gather(output)
    (mask,) = masks
    masks = lite.all_gather(mask)
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(masks[0], masks[1])


@case
def a_divided_attribute_is_whole_with_the_weights(lite):
    build, lite.strategy.tensor_plan = RIGHT["fixed_number_of_heads"]
    model, _ = prepare(lite, build)
    expected = plain(build)(tokens(2))
    with lite.whole_weights(model):
        assert_close(copy.deepcopy(model)(tokens(2)), expected, 1e-6)
    assert_close(model(tokens(2)), expected, 1e-5)


@case
def a_recomputation_by_transformers_draws_the_same_masks(lite):
    gradients = []
    for recomputes in (False, True):
        model, _ = prepare(lite, functools.partial(bert, attention_probs_dropout_prob=0.3, hidden_dropout_prob=0.3))
        if recomputes:
            model.gradient_checkpointing_enable()
        torch.manual_seed(0)
        lite.backward(loss_of(model, tokens(2)))
        gradients.append([weight.grad.tolist() for weight in model.parameters()])
    assert_close(*gradients, 1e-6)


class Recomputed(MLP, GradientCheckpointingLayer):
    """The block itself holds the split layers, and a weight that meets their features."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Dropout(), nn.PReLU()))


@pytest.mark.parametrize("mesh", slow_but(MESHES, "mesh:shard=2,tensor=2"))
def test_transformers_recomputes_a_block_that_holds_split_layers(mesh):
    def step(lite, reentrant):
        plain = Net(Recomputed)
        for block in plain.blocks:
            block.gradient_checkpointing = reentrant is not None
            block._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=reentrant)
        model = lite.setup(plain)
        calls = []
        plain.blocks[0].norm.register_forward_hook(lambda *_: calls.append(1))
        lite.backward(loss_of(model, tokens(2)))
        assert len(calls) == (1 if reentrant is None else 2)
        with lite.whole_weights(model):
            return [weight.grad.clone() for weight in model.parameters()]

    def run(lite):
        lite.strategy.tensor_plan = MLP_PLAN | {"blocks.*.between.1": "replicated_with_grad_allreduce"}
        gradients = []
        for reentrant in (None, False, True):
            torch.manual_seed(0)
            gradients.append(step(lite, reentrant))
        return gradients

    for expected, *recomputed in on_ranks(run, strategy=mesh, devices=MESHES[mesh]):
        assert_close(recomputed, [expected] * 2, 1e-6)


@case
def lite_has_plans_for_vit_and_roberta(lite):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 4}
    vit = functools.partial(_VIT, transformers.ViTConfig(**sizes, image_size=8, patch_size=4))
    roberta = functools.partial(_ROBERTA, transformers.RobertaConfig(**sizes, vocab_size=VOCABULARY))
    for build, batch in ((vit, torch.arange(384.0).sin().view(2, 3, 8, 8)), (roberta, tokens(2))):
        model, _ = prepare(lite, build)
        assert_close(model.eval()(batch).last_hidden_state, plain(build).eval()(batch).last_hidden_state, 1e-5)
        axes = [getattr(weight, "placements", ()) for weight in model.parameters()]
        assert sum(placements[-1:] == (Shard(1),) for placements in axes) == 2  # the attention's and the MLP's output


@case
def t5_and_repeated_heads_generate_and_show_their_attention(lite):
    options = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_attentions": True}
    for build, shown in (
        (lambda: SequenceToSequence(attn_implementation="eager", feed_forward_proj="relu").t5, "cross_attentions"),
        (functools.partial(llama, num_key_value_heads=1, attn_implementation="eager"), "attentions"),
    ):
        model = lite.setup(plain(build).eval())
        # Before any forward, after which FSDP keeps its root unit gathered.
        held = sum(getattr(weight, "to_local", weight.detach)().numel() for weight in model.parameters())
        assert held <= 1.15 * sum(weight.numel() for weight in model.parameters()) / lite.world_size
        found, expected = (each.generate(tokens(2), **options) for each in (model, plain(build).eval()))
        assert_close((found.sequences, found[shown]), (expected.sequences, expected[shown]), 1e-5)


@case
def t5_and_repeated_heads_take_dropout(lite):
    """The trial refuses wrong draws, and the whole weights would drift apart with them."""
    adapters = LoraConfig(r=2, target_modules=["k_proj"], lora_dropout=0.5, init_lora_weights=False)
    for build in (
        functools.partial(SequenceToSequence, dropout_rate=0.3),
        lambda: get_peft_model(llama(num_key_value_heads=1, attention_dropout=0.3), adapters),
    ):
        model, _ = prepare(lite, build)
        logits = logits_of(model.train(), tokens(2)).detach()
        assert not logits.allclose(logits_of(model.eval(), tokens(2)))
        first, second, *_ = lite.all_concat([logits], group=torch.distributed.group.WORLD)
        assert_close(first, second)


@case
def flash_attention_is_tried_as_torchs_own(lite):
    def flash(layer, *args, **kwargs):
        calls.append(layer)
        return ALL_ATTENTION_FUNCTIONS["sdpa"](layer, *args, **kwargs)

    calls = []
    ALL_ATTENTION_FUNCTIONS["flash_for_a_test"] = flash
    model = plain(llama)
    model.config._attn_implementation_internal = "flash_for_a_test"
    assert_close(logits_of(lite.setup(model), tokens(2)), logits_of(plain(llama), tokens(2)), 1e-5)
    assert calls == [layer.self_attn for layer in model.model.layers]


@case
def optimizers_that_need_whole_tensors(lite):
    # Muon works in bf16, which turns a gradient's last bit into a percent of its step.
    for make_optimizer, tolerance in ((torch.optim.Adafactor, 1e-5), (muon, 2e-4)):
        build = functools.partial(llama, num_hidden_layers=1)
        weights, _ = train(lite, *prepare(lite, build, make_optimizer))
        assert_close(weights, train_plainly(build, make_optimizer)[0], tolerance)


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("mesh", slow_but(MESHES, "mesh:tensor=2"))
def test_a_plan_trains_as_one_process_does(mesh, name):
    expected = train_plainly(RIGHT[name][0])
    for result in cases.results(name, mesh, MESHES[mesh]):
        assert_close(result, expected, 1e-5)


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("mesh", slow_but(MESHES, "mesh:tensor=2"))
def test_a_split_model(mesh, name):
    cases.results(name, mesh, MESHES[mesh])


@pytest.mark.slow
def test_two_key_value_heads_on_four_ranks():
    results = on_ranks(functools.partial(trained, qwen, None), strategy="mesh:tensor=4", devices=4)
    assert_close(results[0], train_plainly(qwen), 1e-5)


@slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_bf16(precision):
    def run(lite):
        return train(lite, *prepare(lite, qwen))

    expected = LightningLite(accelerator="cpu", precision=precision).launch(run)
    weights, norms = on_ranks(run, strategy="mesh:shard=2,tensor=2", devices=4, precision=precision)[0]
    assert_close(weights, expected[0], 0.01)
    torch.testing.assert_close(norms.float(), expected[1].float(), rtol=0.05, atol=0)


@slow
def test_a_compiled_model_and_offloaded_weights():
    build = functools.partial(llama, num_hidden_layers=1)

    def run(lite):
        compiled = train(lite, *prepare(lite, lambda: torch.compile(build(), backend="eager")))
        lite.strategy.cpu_offload = True
        return compiled, train(lite, *prepare(lite, build))

    for result in on_ranks(run, strategy="mesh:tensor=2", timeout=300)[0]:
        assert_close(result, train_plainly(build), 1e-5)


REFUSED = {
    "no_plan": (Net, None, r"no plan of its own.*blocks\.\*\.up"),
    "no_match": (Net, {"block.*.up": "colwise"}, r"'block\.\*\.up' in `tensor_plan` matches no layer"),
    "heads": (
        functools.partial(llama, hidden_size=24, num_attention_heads=6, num_key_value_heads=3),
        None,
        r"3 heads of .*k_proj do not divide",
    ),
    "features": (functools.partial(Net, functools.partial(MLP, width=7)), MLP_PLAN, "7 output features.*do not divide"),
    "no_partner": (Net, {"blocks.*.up": "colwise"}, "up colwise, but no rowwise.*colwise_gather_output"),
    "not_linear": (Net, {"blocks.*.norm": "colwise"}, "LayerNorm that the tensor axis cannot split"),
    "half_of_a_tie": (functools.partial(Net, tied=True), {"embedding": "rowwise"}, "head.weight is tied to embedding"),
    "softmax_over_split_features": (
        functools.partial(net_with, functools.partial(nn.Softmax, -1)),
        MLP_PLAN,
        r"change what blocks\.0 computes.*output is another",
    ),
    "undivided_heads": (functools.partial(Net, Attention), ATTENTION_PLAN, r"'blocks\.\*\.n_head': 'divide'"),
    "no_such_attribute": (Net, MLP_PLAN | {"blocks.*.n_head": "divide"}, "matches no integer"),
    "partial_gradient": (functools.partial(net_with, nn.PReLU), MLP_PLAN, re.escape(f"add {SUMMED} to the plan")),
    "draws_for_whole_activations": (functools.partial(Net, DropsItsInputLate), MLP_PLAN, "Move that draw"),
    "not_in_float32": (functools.partial(net_with, InHalfPrecision), MLP_PLAN, "cannot be tried"),
    "norm_over_split_features": (
        functools.partial(net_with, functools.partial(nn.LayerNorm, 12)),
        MLP_PLAN,
        r"change what blocks\.0 computes.*it raises",
    ),
}


def refusal(build, plan, lite):
    with pytest.raises(MisconfigurationException) as caught:
        trained(build, plan, lite)
    return str(caught.value)


refusals = Cases({name: functools.partial(refusal, build, plan) for name, (build, plan, _) in REFUSED.items()})


@pytest.mark.parametrize("name", REFUSED)
def test_a_plan_that_cannot_be_followed_is_refused(name):
    for message in refusals.results(name, "mesh:tensor=2"):
        assert re.search(REFUSED[name][2], message), message


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_the_trial_is_in_float32_whatever_the_precision(precision):
    """Over 2,048 of 4,096 features, mean and variance are only a few percent off."""

    def run(lite):
        torch.set_float32_matmul_precision("medium")
        prepare(lite, llama)[0](tokens(2))
        assert torch.get_float32_matmul_precision() == "medium"
        return refusal(functools.partial(Net, functools.partial(MLP, Normalizing, 4096)), MLP_PLAN, lite)

    for message in on_ranks(run, strategy="mesh:tensor=2", precision=precision):
        assert "its output is another" in message


class ShowingAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, hidden):
        q, k, v = (layer(hidden).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        weights = (q @ k.mT).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2)), weights


def test_attention_weights_cover_all_heads():
    def run(lite):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 8}
        config = transformers.BertConfig(vocab_size=VOCABULARY, attn_implementation="eager", **sizes)
        models = llama(attn_implementation="eager", num_hidden_layers=1), transformers.BertModel(config)
        return [lite.setup(model.eval())(tokens(2), output_attentions=True).attentions for model in models]

    def run_own(lite):
        torch.manual_seed(0)
        net = ShowingAttention()
        model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), 1.0))
        output, weights = model(torch.randn(2, 3, 8))
        lite.backward(output.sum() + weights.square().sum())
        optimizer.step()
        return weights.detach(), lite.full_state_dict(model)

    own_plan = {"[qkv]": "colwise", "out": "rowwise", "": "gather_results"}
    for function, plan in ((torch.no_grad()(run), None), (run_own, own_plan)):
        results = on_ranks(function, strategy=MeshStrategy(tensor=2, tensor_plan=plan))
        assert_close(results, [function(Plain())] * 2, 1e-5)


def test_a_further_split_result_must_be_declared():
    def run(lite):
        plan = {"[qkv]": "colwise", "out": "rowwise"}
        lite.strategy.tensor_plan = plan
        with pytest.raises(MisconfigurationException, match=r"'': 'gather_results'.*'': 'split_results'"):
            lite.setup(ShowingAttention())(torch.ones(2, 3, 8))
        lite.strategy.tensor_plan = plan | {"": "split_results"}
        return lite.setup(ShowingAttention())(torch.ones(2, 3, 8))[1].shape

    assert on_ranks(run, strategy="mesh:tensor=2") == [(2, 1, 3, 3)] * 2


def test_a_loss_on_the_attention_weights_of_some_heads_is_refused():
    def run(lite):
        model, _ = prepare(lite, functools.partial(llama, attn_implementation="eager", num_hidden_layers=1))
        lite.backward(model(tokens(2), output_attentions=True).attentions[0].square().mean())

    with pytest.raises(MisconfigurationException, match="only some heads"):
        on_ranks(run, strategy="mesh:tensor=2")


def test_ranks_on_one_machine_go_through_shared_memory(monkeypatch):
    monkeypatch.setenv("LITE_SHARED_MEMORY", "1")
    build, plan = RIGHT["tied_vocabulary"]
    for result in on_ranks(functools.partial(trained, build, plan), strategy="mesh:tensor=2"):
        assert_close(result, train_plainly(build), 1e-5)


@pytest.mark.parametrize("plan", [["colwise"], {"up": "columns"}])
def test_a_malformed_plan_is_refused_before_the_launch(plan):
    with pytest.raises(MisconfigurationException, match="tensor_plan"):
        MeshStrategy(tensor=2, tensor_plan=plan)


def other_samples(lite, model, optimizer):
    model(tokens(2).roll(lite.global_rank, 0))


def a_call_on_one_rank(lite, model, optimizer):
    if lite.is_global_zero:
        model(tokens(2))
    lite.barrier()


def a_write_on_one_rank(lite, model, optimizer):
    if lite.is_global_zero:
        model.head.bias.data += 1
    train(lite, model, optimizer)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [(other_samples, "different values"), (a_call_on_one_rank, "tensor axis"), (a_write_on_one_rank, "drifted apart")],
)
def test_ranks_that_disagree_get_an_error(mistake, message):
    with pytest.raises(CollectiveError, match=message):
        on_ranks(lambda lite: mistake(lite, *prepare(lite, Encoder)), strategy="mesh:tensor=2", timeout=30)
