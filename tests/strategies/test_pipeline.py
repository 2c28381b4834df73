"""Models that are cut into stages, on real processes, against plain PyTorch in one process."""

import copy
import functools
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lite import LightningLite, MisconfigurationException
from lite.strategies import MeshStrategy
from tests.conformance.mesh_loops import prepare, run_from, sgd
from tests.conformance.mesh_models import VOCABULARY, Encoder, bert, llama, logits_of, loss_of, qwen, tokens
from tests.support import Cases, assert_close, on_ranks

_GPT2 = transformers.GPT2LMHeadModel
_T5 = transformers.T5ForConditionalGeneration
_OPT = transformers.OPTForCausalLM
WIDTH = 8


def gpt2(dropout=0.0):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 16, "n_layer": 3, "n_head": 2}
    return _GPT2(transformers.GPT2Config(**sizes, **rates, bos_token_id=1, eos_token_id=2))


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden, condition=0):
        return self.dropout(self.linear(hidden + condition).tanh())


class Net(nn.Module):
    def __init__(self, block=Block, count=4):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(count))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens)))

    def body(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


class DefinedBackwards(Net):
    """The first stage holds the head, with its batch norm, and the last one the embedding."""

    def __init__(self):
        nn.Module.__init__(self)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)

    def forward(self, tokens):
        return self.head(self.norm(self.body(self.embedding(tokens)).mT).mT)


class ResidualsOutside(Net):
    def body(self, hidden):
        for block in self.blocks:
            hidden = hidden + block(hidden)
            hidden *= 0.9
        return hidden


class Conditioned(Net):
    """Every block, and the head, gets a value from the first stage. A bare parameter is used before the blocks."""

    def __init__(self):
        super().__init__()
        self.condition = nn.Linear(WIDTH, WIDTH)
        self.position = nn.Parameter(torch.randn(16, WIDTH))

    def body(self, hidden):
        hidden = hidden + self.position[: hidden.shape[1]]
        condition = self.condition(hidden)
        for block in self.blocks:
            hidden = block(hidden, condition=condition)
        return hidden * condition


class SharedBetweenBlocks(Net):
    """One norm serves all blocks, the output uses the embedding's weight directly, and the head is never used."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = self.norm(block(hidden))
        return F.linear(hidden, self.embedding.weight)


class OwnCheckpoints(Net):
    def body(self, hidden):
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return hidden


class Counting(Block):
    def forward(self, hidden, counter):
        counter.depth += 1
        return super().forward(hidden) / counter.depth


class Counter:
    depth = 0


class CountsItsBlocks(Net):
    def __init__(self):
        super().__init__(Counting)

    def body(self, hidden):
        counter = Counter()
        for block in self.blocks:
            hidden = block(hidden, counter)
        return hidden


class CollectsWithHooks(Net):
    """It takes the last block's output from a list that hooks on all blocks fill."""

    def __init__(self):
        super().__init__()
        self.outputs = []
        for block in self.blocks:
            block.register_forward_hook(lambda layer, args, output: self.outputs.append(output))

    def body(self, hidden):
        self.outputs.clear()
        return super().body(hidden) + self.outputs[3]


class Translator(nn.Module):
    """T5's blocks pass a position bias along, and its embedding is used in three places."""

    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": VOCABULARY, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
        self.t5 = _T5(transformers.T5Config(**sizes, dropout_rate=0.0))

    def forward(self, tokens):
        return self.t5(input_ids=tokens, decoder_input_ids=tokens)


def opt():
    """Its last norm is defined before its blocks."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 3, "num_attention_heads": 2}
    return _OPT(transformers.OPTConfig(**sizes, word_embed_proj_dim=4, dropout=0.0))


def with_lora():
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return get_peft_model(qwen(num_hidden_layers=3), config)


class LastHiddenStates(nn.Module):
    """transformers collects them with hooks, so the list must have an entry for each skipped block too."""

    def __init__(self):
        super().__init__()
        self.llama = llama(num_hidden_layers=3)

    def forward(self, tokens):
        return self.llama.lm_head(self.llama(tokens, output_hidden_states=True).hidden_states[3])


def frozen_start():
    model = Net()
    for layer in (model.embedding, *model.blocks[:3]):
        layer.requires_grad_(False)
    return model


def sequential():
    layers = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True))]
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))


def recomputing_llama():
    model = llama(num_hidden_layers=3)
    model.gradient_checkpointing_enable()
    return model


MODELS = {
    "llama": functools.partial(llama, num_hidden_layers=3),
    "recomputing_llama": recomputing_llama,
    "gpt2": gpt2,
    "t5": Translator,
    "opt": opt,
    "bert": functools.partial(bert, num_hidden_layers=3),
    "lora": with_lora,
    "last_hidden_states": LastHiddenStates,
    "defined_backwards": DefinedBackwards,
    "residuals_outside": ResidualsOutside,
    "conditioned": Conditioned,
    "shared_between_blocks": SharedBetweenBlocks,
    "own_checkpoints": OwnCheckpoints,
    "counts_its_blocks": CountsItsBlocks,
    "collects_with_hooks": CollectsWithHooks,
    "frozen_start": frozen_start,
    "sequential": sequential,
}


def ragged_batches():
    """They differ in both dimensions. In windows of 4, the last window is shorter than the pipeline."""
    generator = torch.Generator().manual_seed(2)
    shapes = [(2, 5), (3, 9), (1, 7), (2, 4), (2, 8), (1, 3), (3, 6), (2, 5), (2, 7)]
    return [torch.randint(VOCABULARY, shape, generator=generator) for shape in shapes]


def count_tokens(batch):
    return batch[:, 1:].numel()


def train(lite, model, optimizer, step=None):
    """Returns the losses, the norms of the gradients and the weights."""
    losses = []
    norms = []
    for window in lite.accumulate(ragged_batches(), 4, count_tokens):
        losses.append(lite.forward_backward(window, step or functools.partial(loss_of, model)))
        norms.append(lite.clip_gradients(model, optimizer, max_norm=0.5))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses), torch.stack(norms), dict(lite.full_state_dict(model))


def train_plainly(model, optimizer, step=None):
    batches = ragged_batches()
    step = step or functools.partial(loss_of, model)
    losses = []
    norms = []
    for start in range(0, len(batches), 4):
        window = batches[start : start + 4]
        loss = sum(step(batch) * count_tokens(batch) for batch in window) / sum(map(count_tokens, window))
        loss.backward()
        losses.append(loss.detach())
        norms.append(nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses), torch.stack(norms), dict(model.state_dict())


def prepare_plainly(build):
    torch.manual_seed(0)
    model = build()
    return model, sgd([weight for weight in model.parameters() if weight.requires_grad])


def trains_as_one_process(build, lite):
    assert_close(train(lite, *prepare(lite, build)), train_plainly(*prepare_plainly(build)), 1e-5)


def held_elements(model):
    return sum(weight.numel() for weight in model.parameters() if not hasattr(weight, "lite_placeholder"))


def refused(match):
    return pytest.raises(MisconfigurationException, match=match)


three_stages = Cases({name: functools.partial(trains_as_one_process, build) for name, build in MODELS.items()})


@three_stages.add
def a_stage_holds_only_its_own_weights(lite):
    model, optimizer = prepare(lite, functools.partial(Net, count=18))
    train(lite, model, optimizer)
    block = WIDTH * WIDTH + WIDTH
    embedding = VOCABULARY * WIDTH
    expected = [embedding + 4 * block, 11 * block, 3 * block + embedding + VOCABULARY][lite.global_rank]
    assert held_elements(model) == expected
    assert sum(entry["momentum_buffer"].numel() for entry in optimizer.state.values()) == expected


@three_stages.add
def no_more_batches_are_alive_than_stages_follow(lite):
    alive = weakref.WeakSet()
    peaks = []

    class Saved:
        def __init__(self, tensor, batch):
            self.tensor = tensor.detach()
            self.batch = batch
            alive.add(self)

    def step(batch):
        try:
            with torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: Saved(tensor, id(batch)), lambda saved: saved.tensor
            ):
                return loss_of(model, batch)
        finally:
            peaks.append(len({saved.batch for saved in alive}))

    model, _ = prepare(lite, Net)
    for window in lite.accumulate(ragged_batches(), 9):
        lite.forward_backward(window, step)
    assert max(peaks) == 3 - lite.global_rank
    assert not alive


@three_stages.add
def a_call_without_gradients_is_true_on_every_rank(lite):
    for build in (MODELS["llama"], gpt2):
        model, _ = prepare(lite, build)
        plain, _ = prepare_plainly(build)
        prompt = tokens()[:2]
        with torch.no_grad():
            output = model(prompt, output_hidden_states=True)
            expected = plain(prompt, output_hidden_states=True)
        assert_close((output.logits, output.hidden_states), (expected.logits, expected.hidden_states), 1e-6)
        options = {"max_new_tokens": 4, "num_beams": 2, "attention_mask": torch.ones_like(prompt)}
        assert_close(model.generate(prompt, **options), plain.generate(prompt, **options))
        assert held_elements(model) < held_elements(plain)


@pytest.mark.parametrize("name", three_stages)
def test_three_stages(name):
    three_stages.results(name, "mesh:pipeline=3", 3)


cases = Cases()


@cases.add
def gradients_add_up_over_two_windows(lite):
    model, _ = prepare(lite, qwen)
    plain, _ = prepare_plainly(qwen)
    for window in lite.accumulate(ragged_batches()[:2]):
        lite.forward_backward(window, functools.partial(loss_of, model))
    for batch in ragged_batches()[:2]:
        loss_of(plain, batch).backward()
    with lite.whole_weights(model):
        assert_close(
            [weight.grad for weight in model.parameters()], [weight.grad for weight in plain.parameters()], 1e-5
        )


@cases.add
def a_parameter_outside_the_model_is_trained(lite):
    def run(setup, train):
        model, _ = prepare_plainly(Net)
        temperature = nn.Parameter(torch.tensor(2.0))
        model, optimizer = setup(model, sgd([*model.parameters(), temperature]))
        return train(model, optimizer, lambda batch: loss_of(model, batch) / temperature), temperature

    assert_close(run(lite.setup, functools.partial(train, lite)), run(lambda *both: both, train_plainly), 1e-5)


@cases.add
def all_stages_start_from_rank_zero_and_take_a_late_optimizer(lite):
    torch.manual_seed(lite.global_rank)
    model = lite.setup(Net())
    optimizer = lite.setup_optimizers(sgd(model.parameters()))
    assert_close(train(lite, model, optimizer), train_plainly(*prepare_plainly(Net)), 1e-5)


@cases.add
def batch_statistics_come_from_their_stage(lite):
    def build():
        return Net(lambda: nn.Sequential(nn.Flatten(0, 1), nn.BatchNorm1d(WIDTH), nn.Unflatten(0, (1, -1))))

    def step(model, batch):
        return loss_of(model, batch.view(1, -1))

    model, optimizer = prepare(lite, build)
    plain, plain_optimizer = prepare_plainly(build)
    result = train(lite, model, optimizer, functools.partial(step, model))
    assert_close(result, train_plainly(plain, plain_optimizer, functools.partial(step, plain)), 1e-5)
    with torch.inference_mode():
        assert_close(model.eval()(tokens()), plain.eval()(tokens()), 1e-5)


@cases.add
def extra_state_comes_from_the_stage_that_changes_it(lite):
    class CountsCalls(nn.Module):
        calls = 0

        def get_extra_state(self):
            return torch.tensor(self.calls)

        def set_extra_state(self, state):
            self.calls = int(state)

    class CountingBlock(CountsCalls, Block):
        def forward(self, hidden):
            self.calls += 1
            return super().forward(hidden) / self.calls

    class CountingNet(CountsCalls, Net):
        def body(self, hidden):
            hidden = super().body(hidden)
            self.calls += 1
            return hidden

    trains_as_one_process(functools.partial(CountingNet, CountingBlock), lite)


@cases.add
def an_encoder_with_padding_is_evaluated_alike(lite):
    class Padded(Encoder):
        def forward(self, tokens):
            padding = torch.arange(tokens.shape[1]).expand_as(tokens) > 4
            return self.head(self.encoder(self.embedding(tokens), src_key_padding_mask=padding))[:, :5]

    model, _ = prepare(lite, Padded)
    plain, _ = prepare_plainly(Padded)
    with torch.no_grad():
        assert_close(model.eval()(tokens()), plain(tokens()), 1e-5)


@cases.add
def a_window_without_gradients_gives_its_loss(lite):
    model, _ = prepare(lite, Net)
    plain, _ = prepare_plainly(Net)
    with torch.no_grad():
        (window,) = [
            lite.forward_backward(window, functools.partial(loss_of, model))
            for window in lite.accumulate(tokens().split(4), 5)
        ]
        assert_close(window, loss_of(plain, tokens()), 1e-5)


@cases.add
def stages_agree_on_what_step_draws_and_batches_differ_in_it(lite):
    class Denoiser(Net):
        def forward(self, noisy):
            return self.body(F.dropout(noisy, 0.5))

    def step(batch):
        noise = torch.randn(4, WIDTH) * np.random.rand()
        drawn.append(noise)
        return F.mse_loss(model(noise), noise)

    drawn = []
    model, _ = prepare(lite, lambda: Denoiser(functools.partial(Block, 0.5)))
    lite.seed_everything(lite.global_rank)
    for window in lite.accumulate(ragged_batches()[:6], 3):
        lite.forward_backward(window, step)
    first, second = lite.all_gather(torch.stack(drawn))
    assert_close(first, second)
    assert len(first[:, 0, 0].unique()) == 6


@cases.add
def windows_of_one_batch_draw_as_one_process_does(lite):
    build = functools.partial(gpt2, 0.3)
    plain, _ = prepare_plainly(build)
    expected = [loss_of(plain, batch).detach() for batch in ragged_batches()[:3]]
    model, _ = prepare(lite, build)
    step = functools.partial(loss_of, model)
    assert_close(
        [lite.forward_backward(window, step) for window in lite.accumulate(ragged_batches()[:3])], expected, 1e-5
    )


@cases.add
def a_model_that_draws_nothing_leaves_the_generator_alone(lite):
    model, optimizer = prepare(lite, Net)
    before = torch.get_rng_state()
    train(lite, model, optimizer)
    assert_close(torch.get_rng_state(), before)


@cases.add
def whole_weights_can_be_changed_copied_and_called(lite):
    model, optimizer = prepare(lite, qwen)
    plain, plain_optimizer = prepare_plainly(qwen)
    with lite.whole_weights(model), torch.no_grad():
        assert_close(logits_of(copy.deepcopy(model), tokens()), logits_of(plain, tokens()), 1e-6)
        for changed in (model, plain):
            changed.model.layers[0].mlp.up_proj.weight.mul_(2)
        plain.model.norm.weight.add_(1)
        if lite.is_global_zero:  # which does not hold it
            model.model.norm.weight.add_(1)
        with refused("whole_weights"):
            optimizer.step()
    assert held_elements(model) < held_elements(plain)
    assert_close(train(lite, model, optimizer), train_plainly(plain, plain_optimizer), 1e-5)


@cases.add
def weights_load_into_their_stages(lite):
    with lite.init_module(empty_init=True):
        model = Net()
    model = lite.setup(model)
    plain, _ = prepare_plainly(Net)
    model.load_state_dict(plain.state_dict())
    assert_close(dict(lite.full_state_dict(model)), dict(plain.state_dict()))


@cases.add
def what_needs_the_whole_model_is_refused(lite):
    model, optimizer = prepare(lite, Net)
    with refused("forward_backward"):
        model(tokens())
    with refused("whole_weights"):
        [weight.sum() for weight in model.parameters()]
    with refused("whole_weights"):
        copy.deepcopy(model)
    for window in lite.accumulate([tokens()]):
        lite.forward_backward(window, functools.partial(loss_of, model))
    with refused("clip_gradients"):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    with refused("Save the optimizer itself"):
        copy.deepcopy(optimizer.state_dict())
    with refused("LBFGS"):
        lite.setup_optimizers(torch.optim.LBFGS(model.parameters()))
    with refused("repeated blocks"):
        lite.setup(nn.Linear(2, 2))


@cases.add
def the_cut_can_be_named(lite):
    lite.strategy.pipeline_cuts = ["blocks.9"]
    with refused("'blocks.0' to 'blocks.3'"):
        lite.setup(Net())
    lite.strategy.pipeline_cuts = ["blocks.1"]
    model, optimizer = prepare(lite, Net)
    lite.strategy.pipeline_cuts = None
    assert [not hasattr(block.linear.bias, "lite_placeholder") for block in model.blocks].count(True) == (
        1 if lite.is_global_zero else 3
    )
    assert_close(train(lite, model, optimizer), train_plainly(*prepare_plainly(Net)), 1e-5)


@pytest.mark.parametrize("name", cases)
def test_two_stages(name):
    cases.results(name, "mesh:pipeline=2")


def test_cuts_that_do_not_fit_the_mesh_are_refused_before_the_launch():
    for cuts in ("blocks.1", ["blocks.1", "blocks.2"]):
        with refused("pipeline_cuts"):
            MeshStrategy(pipeline=2, pipeline_cuts=cuts)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 1e-3), ("bf16-true", 2e-2), ("16-mixed", 1e-3)])
def test_half_precision_is_as_on_one_device(precision, tolerance):
    def run(lite):
        losses, norms, weights = train(lite, *prepare(lite, Conditioned))
        return losses, norms.float(), weights

    expected = LightningLite(accelerator="cpu", precision=precision).launch(run)
    for result in on_ranks(run, strategy="mesh:pipeline=2", precision=precision):
        assert_close(result, expected, tolerance)


def test_reproducible_draws_follow_their_batch_through_stages_and_recomputation():
    def run(lite, recomputes=False):
        if recomputes:
            lite.strategy.activation_checkpointing_policy = (type(gpt2().transformer.h[0]),)
        model, optimizer = prepare(lite, functools.partial(gpt2, 0.3))
        loader = lite.setup_dataloaders(DataLoader(tokens(), 2, shuffle=True))
        for _ in range(2):
            for window in lite.accumulate(loader, samples=12):
                lite.forward_backward(window, functools.partial(loss_of, model))
                optimizer.step()
                optimizer.zero_grad()
        return dict(lite.full_state_dict(model))

    expected = LightningLite(accelerator="cpu", reproducible=True).launch(run)
    for weights in on_ranks(run, True, strategy="mesh:shard=2,pipeline=2", devices=4, reproducible=True):
        assert_close(weights, expected, 1e-5)


def test_a_checkpoint_moves_between_pipelines_and_ddp(tmp_path):
    def from_both_forms(lite, folder):
        return [run_from(lite, folder / "shards", None), run_from(lite, folder / "whole.pt", None)]

    def resumed_exactly_and_from_one_device(lite):
        straight = run_from(lite, None, tmp_path / "dropout", 0.3)
        assert_close(run_from(lite, tmp_path / "dropout" / "shards", None, 0.3), straight)
        return [*from_both_forms(lite, tmp_path / "one"), run_from(lite, None, tmp_path / "four")]

    expected = LightningLite(accelerator="cpu").launch(run_from, None, tmp_path / "one")
    results = on_ranks(resumed_exactly_and_from_one_device, strategy="mesh:shard=2,pipeline=2", devices=4)[0]
    results += on_ranks(from_both_forms, tmp_path / "four", strategy="ddp")[0]
    results += on_ranks(from_both_forms, tmp_path / "four", strategy="mesh:pipeline=2")[0]
    for weights in results:
        assert_close(weights, expected, 1e-5)
