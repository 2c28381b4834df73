"""The expert axis with the rest of Lite, with a script's own experts, and what it refuses."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lite import CollectiveError, LightningLite, MisconfigurationException
from lite.checkpoint.checkpoints import SavedInsideStep
from lite.strategies import MeshStrategy
from tests.conformance.expert_models import labelled, loss_of, mixtral, samples, train, train_plainly, trained
from tests.conformance.mesh_loops import adamw, prepare, sgd
from tests.conformance.mesh_models import slow, slow_but
from tests.support import Cases, assert_close, forked, on_ranks

MESHES = {"mesh:expert=2": 2, "mesh:shard=4,expert=2": 4, "mesh:tensor=2,expert=2": 4}
on_meshes = pytest.mark.parametrize("mesh", slow_but(MESHES, "mesh:expert=2"))


def eager():
    return mixtral(experts_implementation="eager")


def recomputing():
    model = mixtral()
    model.activation_checkpointing_enable()
    return model


def frozen_experts():
    model = mixtral()
    for layer in model.model.layers:
        layer.mlp.experts.requires_grad_(False)
    return model


def hooked():
    model = mixtral()
    model.model.layers[0].mlp.experts.down_proj.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model


def with_a_checkpointing_policy(lite):
    lite.strategy.activation_checkpointing_policy = (type(mixtral().model.layers[0]),)
    result = trained(mixtral, lite, round_size=4)
    lite.strategy.activation_checkpointing_policy = None
    return result


def without_logits(lite):
    torch.manual_seed(0)
    model = mixtral()
    return train(lite, *lite.setup(model, sgd(model.parameters()), keep_logits=False), round_size=4)


def built_in_files(lite):
    def build():
        with lite.init_module():
            return mixtral()

    return trained(build, lite, round_size=4)


VARIANTS = {build.__name__: build for build in (eager, recomputing, frozen_experts, hooked)}
cases = Cases({name: functools.partial(trained, build, round_size=4) for name, build in VARIANTS.items()})
cases.add(with_a_checkpointing_policy)
cases.add(without_logits)
cases.add(built_in_files)


@on_meshes
@pytest.mark.parametrize("name", slow_but(list(cases), "eager", "with_a_checkpointing_policy"))
def test_windows_of_two_rounds_train_as_on_one_process(mesh, name):
    for result in cases.results(name, mesh, MESHES[mesh]):
        assert_close(result, train_plainly(VARIANTS.get(name, mixtral), round_size=4), 1e-5)


def evaluated(model, whole_weights):
    batch = default_collate(samples()[:2])
    loss_of(model, batch).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    with whole_weights, torch.no_grad():
        model.model.layers[0].mlp.experts.down_proj[1] *= 2
        inside = model(**batch).logits
    with torch.no_grad():
        outside = model(**batch).logits
    generated = model.generate(batch["input_ids"][:1, :3], max_new_tokens=3, use_cache=True, output_router_logits=False)
    return torch.tensor(norm), inside, outside, generated


@cases.add
def evaluation(lite):
    model, _ = prepare(lite, mixtral)
    return evaluated(model, lite.whole_weights(model))


@on_meshes
@pytest.mark.parametrize("name", ["evaluation"])
def test_torchs_clipping_whole_weights_and_generate_give_the_true_output(mesh, name):
    torch.manual_seed(0)
    expected = evaluated(mixtral(), torch.no_grad())
    for result in cases.results(name, mesh, MESHES[mesh]):
        assert_close(result, expected, 1e-5)


@cases.add
def memory(lite):
    """With one expert for each rank of the axis, FSDP has to cut within it."""
    count = lite.strategy.expert * lite.strategy.sizes["tensor"]
    model, _ = prepare(lite, functools.partial(mixtral, num_local_experts=count))
    experts = model.model.layers[0].mlp.experts
    in_forward = []
    experts.act_fn.register_forward_hook(lambda *_: in_forward.append(len(experts.down_proj)))
    lite.backward(loss_of(model, default_collate(samples()[:2])))
    return experts.down_proj.numel() / experts.down_proj.to_local().numel(), in_forward


@on_meshes
@pytest.mark.parametrize("name", ["memory"])
def test_a_rank_holds_an_even_share_and_computes_with_its_own_experts_only(mesh, name):
    assert cases.results(name, mesh, MESHES[mesh]) == [(MESHES[mesh], [1])] * MESHES[mesh]


@slow
def test_regrouped_windows_train_and_publish_as_on_one_process(tmp_path):
    build = functools.partial(mixtral, output_router_logits=False)

    def run(lite):
        model, optimizer = prepare(lite, build)
        loader = lite.setup_dataloaders(DataLoader(samples(), 2))
        lengths = [int(sample["attention_mask"].sum()) for sample in samples()]
        for window in lite.accumulate(loader, samples=8, weight=labelled, lengths=lengths):
            lite.forward_backward(window, functools.partial(loss_of, model))
            lite.clip_gradients(model, optimizer, max_norm=2.0)
            optimizer.step()
            optimizer.zero_grad()
        lite.save_pretrained(model, tmp_path / "tuned")

    on_ranks(run, strategy="mesh:expert=2")
    published = type(build()).from_pretrained(tmp_path / "tuned")
    assert_close(dict(published.state_dict()), train_plainly(build)[0], 1e-5)


@slow
def test_a_checkpoint_moves_between_meshes_and_ddp(tmp_path):
    def run_from(lite, source, target):
        model, optimizer = prepare(lite, mixtral, adamw)
        loader = lite.setup_dataloaders(DataLoader(samples(), 8 // lite.data_parallel_size))
        state = {"model": model, "optimizer": optimizer, "data": loader}
        if source is not None:
            lite.load(tmp_path / source, state)

        def save_once():
            if not lite.broadcast((tmp_path / target).exists()):
                lite.save(state, tmp_path / target, sharded=not target.endswith(".pt"))

        return train(lite, model, optimizer, loader=loader, after_step=save_once)[0]

    results = on_ranks(run_from, None, "first", strategy="mesh:shard=4,expert=2", devices=4)
    results += on_ranks(run_from, "first", "second.pt", strategy="ddp")
    results += on_ranks(run_from, "first", "third", strategy="mesh:expert=2")
    results += on_ranks(run_from, "second.pt", "fourth", strategy="mesh:tensor=2,expert=2", devices=4)
    for weights in results:
        assert_close(weights, train_plainly(mixtral, make_optimizer=adamw)[0], 1e-5)


@slow
@pytest.mark.parametrize(
    ("build", "options", "tolerance"),
    [
        (functools.partial(mixtral, attention_dropout=0.3), {"reproducible": True}, 1e-5),
        # With every expert chosen, rounding cannot change a token's route.
        (functools.partial(mixtral, num_experts_per_tok=4), {"precision": "bf16-mixed"}, 1e-2),
        (functools.partial(mixtral, num_experts_per_tok=4), {"precision": "bf16-true"}, 2e-2),
    ],
    ids=["reproducible", "bf16-mixed", "bf16-true"],
)
def test_dropout_and_bf16_are_as_on_one_process(build, options, tolerance):
    expected, _ = LightningLite(accelerator="cpu", **options).launch(functools.partial(trained, build))
    for weights, _ in on_ranks(functools.partial(trained, build), strategy="mesh:expert=2", **options):
        assert_close(weights, expected, tolerance)


@slow
def test_pending_gradients_resume_on_the_same_mesh_only(tmp_path):
    def run(lite, saves):
        model, optimizer = prepare(lite, mixtral)
        state = {"model": model, "optimizer": optimizer}
        if saves:
            lite.backward(loss_of(model, default_collate(samples()[lite.global_rank :: 2])))
            lite.save(state, tmp_path / "inside.pt")
        else:
            lite.load(tmp_path / "inside.pt", state)
        optimizer.step()
        return dict(lite.full_state_dict(model))

    for straight, resumed in on_ranks(lambda lite: (run(lite, True), run(lite, False)), strategy="mesh:expert=2"):
        assert_close(resumed, straight)
    with pytest.raises(SavedInsideStep, match=r"gradients.*shard=2,expert=2"):
        on_ranks(run, False, strategy="mesh:shard=2")


@slow
def test_experts_that_the_tensor_axis_cannot_spread_stay_whole_with_a_note(capfd):
    build = functools.partial(mixtral, num_local_experts=3)
    for result in on_ranks(functools.partial(trained, build), strategy="mesh:tensor=2"):
        assert_close(result, train_plainly(build), 1e-5)
    assert "3 experts, which do not divide among `tensor=2` ranks. Use `expert`" in capfd.readouterr().err


@slow
def test_offloaded_experts_train_as_on_one_process():
    for result in on_ranks(functools.partial(trained, mixtral), strategy=MeshStrategy(expert=2, cpu_offload=True)):
        assert_close(result, train_plainly(mixtral), 1e-5)


@slow
def test_the_replica_check_compares_the_copies_of_an_expert():
    def run(lite):
        model, optimizer = prepare(lite, mixtral)
        model.model.layers[0].mlp.experts.down_proj.to_local().detach().add_(lite.global_rank == 3)
        train(lite, model, optimizer)

    with pytest.raises(CollectiveError, match=r"differ in the weight `model\.layers\.0\.mlp\.experts\.down_proj\[2:4"):
        on_ranks(run, strategy="mesh:replicate=2,expert=2", devices=4)


# A script's own experts

PLAN = {"blocks.*.experts": "experts", "blocks.*.experts.count": "divide"}


class Experts(nn.Module):
    def __init__(self, count=4):
        super().__init__()
        self.count = count
        self.weight = nn.Parameter(torch.randn(count, 6, 6) / 2)
        self.bias = nn.Parameter(torch.randn(count, 6))

    def forward(self, tokens, indices, weights):
        result = torch.zeros_like(tokens)
        for expert in range(self.count):
            rows, slots = torch.where(indices == expert)
            if len(rows):
                result = result.index_add(0, rows, self.one(expert, tokens[rows], weights[rows, slots, None]))
        return result

    def one(self, expert, tokens, weights):
        return F.linear(tokens, self.weight[expert], self.bias[expert]).tanh() * weights


class Block(nn.Module):
    def __init__(self, experts, choices):
        super().__init__()
        self.router = nn.Linear(6, choices)
        self.experts = experts

    def forward(self, tokens):
        weights, indices = self.router(tokens).softmax(-1).topk(2)
        return tokens + self.experts(tokens, weights=weights, indices=indices)


class Net(nn.Module):
    """Its first block chooses only the first two experts, so the second rank has nothing to compute there."""

    def __init__(self, make_experts=Experts):
        super().__init__()
        self.blocks = nn.Sequential(Block(make_experts(), 2), Block(make_experts(), 3))

    def forward(self, tokens):
        return self.blocks(tokens)


def some_tokens():
    return torch.randn(5, 6, generator=torch.Generator().manual_seed(1))


def own_job(plan=PLAN, **options):
    return forked(MeshStrategy(expert=2, expert_plan=plan), **options)


@pytest.mark.parametrize("devices", slow_but([2, 4], 2))
def test_a_rank_without_tokens_and_experts_without_any_are_right(devices):
    def gradients(lite):
        model, _ = prepare(lite, Net)
        own = some_tokens() if lite.global_rank == 0 else some_tokens()[:0]
        lite.backward(model(own).square().sum() * lite.world_size / 5)
        with lite.whole_weights(model):
            return [weight.grad.clone() for weight in model.parameters()]

    torch.manual_seed(0)
    plain = Net()
    (plain(some_tokens()).square().sum() / 5).backward()
    assert_close(own_job(devices=devices).launch(gradients), [weight.grad for weight in plain.parameters()], 1e-5)


def test_an_overflow_in_the_experts_of_a_rank_whose_batch_has_no_weight_skips_the_step():
    class Overflowing(Experts):
        def one(self, expert, tokens, weights):
            result = super().one(expert, tokens, weights)
            if self.overflows and result.requires_grad:
                result.register_hook(lambda gradient: gradient * torch.inf)
            return result.float()

    def run(lite):
        model, optimizer = prepare(lite, functools.partial(Net, Overflowing))
        loader = lite.setup_dataloaders(DataLoader(some_tokens()[None], 1))
        weights = [lite.full_state_dict(model)["blocks.1.experts.bias"].clone()]
        for overflows in (True, False):
            Overflowing.overflows = overflows and lite.global_rank == 1
            for window in lite.accumulate(loader, steps=1):
                lite.forward_backward(window, lambda batch: model(batch[0]).square().mean() / 1000)
                optimizer.step()
                optimizer.zero_grad()
            weights.append(lite.full_state_dict(model)["blocks.1.experts.bias"].clone())
        return weights

    first, after_overflow, last = own_job(precision="16-mixed").launch(run)
    assert torch.equal(after_overflow, first)
    assert last.isfinite().all() and not torch.equal(last, first)


class Limited(Experts):
    def one(self, expert, tokens, weights):
        return super().one(expert, tokens, weights) * (torch.arange(len(tokens)) < 64 // self.count)[:, None]


class ScalesItsInput(Experts):
    def one(self, expert, tokens, weights):
        return super().one(expert, tokens * weights, 1.0)


class Drops(Experts):
    def one(self, expert, tokens, weights):
        return F.dropout(super().one(expert, tokens, weights), 0.5, self.training)


class OneHot(Experts):
    def forward(self, tokens, indices, weights):
        gates = torch.einsum("tke,tk->te", F.one_hot(indices, self.count).to(weights), weights)
        return torch.einsum("te,eoi,ti->to", gates, self.weight, tokens)


def with_a_shared_weight():
    experts = Experts()
    experts.scale = nn.Parameter(torch.ones(6))
    return experts


REFUSED = {
    "a_list": (lambda: nn.ModuleList([nn.Linear(6, 6), nn.Linear(6, 6)]), None, "no `forward`"),
    "odd_count": (functools.partial(Experts, 3), None, "3 experts, which do not divide among `expert=2`"),
    "shared_weight": (with_a_shared_weight, None, r"scale of shape \(6,\)"),
    "limited": (Limited, PLAN, "on rank ., blocks.0.experts gives other results"),
    "scales_its_input": (ScalesItsInput, None, "gives other results"),
    "undivided": (OneHot, None, "'divide' in `expert_plan`, such as `count`"),
    "drops": (Drops, None, "draws random numbers"),
    "no_match": (Experts, {"block.*.experts": "experts"}, "matches no layer"),
}


@pytest.mark.parametrize("name", slow_but(REFUSED, "odd_count", "scales_its_input"))
def test_experts_that_cannot_be_spread_are_refused(name):
    make_experts, plan, cause = REFUSED[name]

    def run(lite):
        model, _ = prepare(lite, functools.partial(Net, make_experts))
        model(some_tokens())

    with pytest.raises(MisconfigurationException, match=cause):
        own_job(plan or {"blocks.*.experts": "experts"}, reproducible=name == "drops").launch(run)


def test_ranks_in_different_layers_are_an_error():
    class TwoWays(Block):
        def __init__(self):
            super().__init__(Experts(), 4)
            self.others = Experts()

        def forward(self, tokens, name):
            weights, indices = self.router(tokens).topk(2)
            return getattr(self, name)(tokens, indices, weights)

    def run(lite):
        model, _ = prepare(lite, TwoWays)
        model(some_tokens(), ["experts", "others"][lite.global_rank])

    with pytest.raises(CollectiveError, match=r"(?s)rank 0: .*counts of experts.*rank 1: .*counts of others"):
        own_job({"experts": "experts", "others": "experts"}).launch(run)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"expert": 3}, "must divide the number of ranks that shard the weights, which is 4"),
        ({"expert": 4, "tensor": 2}, "which is 2 here"),
        ({"expert": -1}, "at least 1"),
        ({"expert": 2, "expert_plan": ["experts"]}, "must map patterns"),
        ({"expert": 2, "expert_plan": {"experts": "colwise"}}, "divide"),
    ],
)
def test_bad_arguments_are_refused_before_the_launch(arguments, cause):
    with pytest.raises(MisconfigurationException, match=cause):
        LightningLite(accelerator="cpu", strategy=MeshStrategy(**arguments), devices=4)
