"""Kinds of layers, and ways to put models together."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from tests.conformance.scenarios import Block, Net, dataset
from tests.conformance.techniques.common import PROBE, batches, mse, set_up, sgd, technique, train


class Checkpointed(Net):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


@technique
def checkpointing(lite):
    """Activation checkpointing"""
    return train(lite, *set_up(lite, Checkpointed(reentrant=False)))


@technique
def reentrant_checkpointing(lite):
    """Activation checkpointing with `use_reentrant=True`"""
    return train(lite, *set_up(lite, Checkpointed(reentrant=True)))


@technique
def compiled_blocks(lite):
    """`torch.compile` on each block"""
    model = Net()
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend="eager")
    weights = train(lite, *set_up(lite, model))
    return {name.replace("_orig_mod.", ""): weight for name, weight in weights.items()}


class LanguageModel(nn.Module):
    def __init__(self, tied=False, **options):
        super().__init__()
        self.embedding = nn.Embedding(11, 7, **options)
        self.blocks = nn.Sequential(Block(7), Block(7))
        self.head = nn.Linear(7, 11, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def train_on_tokens(lite, model, optimizer):
    tokens = torch.arange(36) * 7 % 11
    data = TensorDataset(tokens, tokens.roll(1))
    return train(lite, model, optimizer, lambda model, x, y: F.cross_entropy(model(x), y), data=data)


@technique
def tied_weights(lite):
    """An output layer tied to the embedding"""
    return train_on_tokens(lite, *set_up(lite, LanguageModel(tied=True)))


@technique
def sparse_embedding(lite):
    """`Embedding(sparse=True)`"""
    model = LanguageModel(sparse=True)
    return train_on_tokens(lite, *lite.setup(model, torch.optim.SGD(model.parameters(), lr=0.1)))


@technique
def repeated_block(lite):
    """One block applied several times"""
    model = Net()
    model.blocks.append(model.blocks[0])
    return train(lite, *set_up(lite, model))


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(1, 4, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        states, _ = self.recurrent(x.unsqueeze(-1))
        return self.head(self.attention(states).mean(1))


@technique
def lstm_and_attention(lite):
    """`LSTM` and `TransformerEncoderLayer`, trained and evaluated"""
    model, optimizer = set_up(lite, Sequences())
    weights = train(lite, model, optimizer)
    model.eval()
    with torch.no_grad():
        return weights, model(PROBE)


class Spectral(Net):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(3, dtype=torch.cfloat))

    def forward(self, x):
        return super().forward(torch.fft.irfft(torch.fft.rfft(x) * self.filter, n=5))


@technique
def complex_parameter(lite):
    """A complex parameter beside real ones"""
    return train(lite, *set_up(lite, Spectral()))


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(0.1))

    def forward(self, x):
        return super().forward(x) * self.log_scale.exp()


@technique
def scalar_parameter(lite):
    """A scalar parameter"""
    return train(lite, *set_up(lite, Scaled()))


def _clamp(weight):
    weight.data.clamp_(-0.2, 0.2)


class Binary(Block):
    """It writes through a helper and only in its second call, so no later write makes up for a lost one."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 2:
            _clamp(self.linear.weight)
        return super().forward(x)


@technique
def writing_in_forward(lite):
    """A block that clamps its weight in `forward`"""
    model = Net()
    model.blocks = nn.ModuleList(Binary(7) for _ in range(2))
    return train(lite, *set_up(lite, model))


class TiedAutoencoder(Net):
    def forward(self, x):
        hidden = self.blocks[0](self.stem(x))
        return self.head(self.blocks[1](hidden @ self.blocks[0].linear.weight))


@technique
def reading_a_blocks_weight(lite):
    """A `forward` that reuses the weight of one of its blocks"""
    return train(lite, *set_up(lite, TiedAutoencoder()))


class Described(Net):
    def forward(self, x):
        return SimpleNamespace(prediction=super().forward(x))


@technique
def object_as_output(lite):
    """A `forward` that returns an object of its own"""
    return train(lite, *set_up(lite, Described()), lambda model, x, y: F.mse_loss(model(x).prediction, y))


@technique
def evaluation(lite):
    """Evaluating under `inference_mode`, and with gradients left on"""
    model, optimizer = set_up(lite, Net())
    outputs = []

    def evaluate():
        with torch.inference_mode():
            outputs.append(model(PROBE).tolist())
        outputs.append(model(PROBE).tolist())

    return train(lite, model, optimizer, after_step=evaluate), outputs


@technique
def lazy_layer(lite):
    """A lazy layer that first runs after `setup`"""
    model = Net()
    model.stem = nn.LazyLinear(7)
    return train(lite, *set_up(lite, model))


@technique
def lazy_layer_after_a_dry_run(lite):
    """A lazy layer that has run before `setup`"""
    model = Net()
    model.stem = nn.LazyLinear(7)
    model(PROBE)
    return train(lite, *set_up(lite, model))


def _with_each_block(lite, change):
    model = Net()
    for block in model.blocks:
        change(block.linear)
    return train(lite, *set_up(lite, model))


@technique
def spectral_norm(lite):
    """`parametrizations.spectral_norm`"""
    return _with_each_block(lite, parametrizations.spectral_norm)


@technique
def spectral_norm_by_hook(lite):
    """The older `nn.utils.spectral_norm`"""
    return _with_each_block(lite, nn.utils.spectral_norm)


@technique
def weight_norm(lite):
    """`parametrizations.weight_norm`"""
    return _with_each_block(lite, parametrizations.weight_norm)


@technique
def pruning_before_setup(lite):
    """`nn.utils.prune` before `setup`"""
    return _with_each_block(lite, lambda layer: prune.l1_unstructured(layer, "weight", 0.4))


@technique
def frozen_backbone(lite):
    """Frozen layers, with BatchNorm in `eval` mode"""
    model = Net()
    model.stem = nn.Sequential(model.stem, nn.BatchNorm1d(7)).requires_grad_(False).eval()
    model.stem[1].running_mean.fill_(0.5 + lite.global_rank)  # `setup` gives all ranks rank 0's
    return train(lite, *set_up(lite, model))


@technique
def freezing_later(lite):
    """Freezing a layer during training"""
    model, optimizer = set_up(lite, Net())
    return train(lite, model, optimizer, after_step=lambda: model.blocks[0].requires_grad_(False))


@technique
def thawing(lite):
    """Thawing a layer during training"""
    model = Net()
    model.blocks[0].requires_grad_(False)
    model, optimizer = set_up(lite, model)
    return train(lite, model, optimizer, after_step=lambda: model.blocks[0].requires_grad_(True))


class LayerDrop(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.head(self.blocks[self.calls % 2](self.stem(x)))


@technique
def layer_drop(lite):
    """Skipping a block in some steps, the same on all ranks"""
    return train(lite, *set_up(lite, LayerDrop()))


class Mixture(nn.Module):
    """Routes each sample by the sign of its first feature."""

    def __init__(self, skips_idle):
        super().__init__()
        self.skips_idle = skips_idle
        self.experts = nn.ModuleList(nn.Linear(5, 7) for _ in range(2))
        self.head = nn.Linear(7, 2)

    def forward(self, x):
        hidden = x.new_zeros(len(x), 7)
        for index, expert in enumerate(self.experts):
            chosen = (x[:, 0] > 0) == bool(index)
            if chosen.any() or not self.skips_idle:
                hidden[chosen] = expert(x[chosen])
        return self.head(hidden.tanh())


def _one_expert_per_rank():
    x, y = dataset(36).tensors
    x[:, 0] = torch.tensor([-1.0, 1.0]).repeat(18)
    return TensorDataset(x, y)


@technique
def mixture_of_experts(lite):
    """A mixture of experts that calls idle experts with no rows"""
    return train(lite, *set_up(lite, Mixture(skips_idle=False)), data=_one_expert_per_rank())


@technique
def mixture_that_skips_experts(lite):
    """A mixture of experts in which the ranks skip different experts"""
    return train(lite, *set_up(lite, Mixture(skips_idle=True)), data=_one_expert_per_rank())


@technique
def calling_submodules(lite):
    """Calling the model's layers from the loop"""

    def loss(model, x, y):
        hidden = model.stem(x)
        for block in model.blocks:
            hidden = block(hidden)
        return F.mse_loss(model.head(hidden), y)

    return train(lite, *set_up(lite, Net()), loss)


@technique
def module_dict(lite):
    """A `ModuleDict` as the model"""

    def loss(model, x, y):
        hidden = model["encoder"](x)
        return mse(model["decoder"], hidden, y) if "decoder" in model else hidden.mean()

    return train(lite, *set_up(lite, nn.ModuleDict({"encoder": Net(5, 3), "decoder": Net(3, 2)})), loss)


@technique
def distillation(lite):
    """Distilling from a frozen teacher"""
    student, optimizer = set_up(lite, Net())
    teacher = lite.setup(Net().requires_grad_(False).eval())
    return train(lite, student, optimizer, lambda student, x, y: mse(student, x, teacher(x)))


@technique
def gan(lite):
    """A GAN that freezes the critic for the generator's step"""
    generator, generator_optimizer = set_up(lite, Net())
    critic, critic_optimizer = set_up(lite, Net(2, 1))
    for noise, real in batches(lite):
        fake = generator(noise)
        critic.requires_grad_(True)
        critic_optimizer.zero_grad()
        lite.backward(F.softplus(-critic(real)).mean(), model=critic)
        lite.backward(F.softplus(critic(fake.detach())).mean(), model=critic)
        critic_optimizer.step()
        critic.requires_grad_(False)
        generator_optimizer.zero_grad()
        lite.backward(F.softplus(-critic(fake)).mean(), model=generator)
        generator_optimizer.step()
    return lite.full_state_dict(generator), lite.full_state_dict(critic)


@technique
def one_optimizer_for_two_models(lite):
    """An encoder and a decoder with one optimizer"""
    encoder = lite.setup_module(Net(5, 3))
    decoder = lite.setup_module(Net(3, 2))
    optimizer = lite.setup_optimizers(sgd([*encoder.parameters(), *decoder.parameters()]))
    weights = train(lite, decoder, optimizer, lambda decoder, x, y: mse(decoder, encoder(x), y))
    return weights, lite.full_state_dict(encoder)


@technique
def two_models_that_share_a_layer(lite):
    """Two models that share a layer"""
    actor = Net()
    critic = Net()
    critic.stem = actor.stem
    actor, actor_optimizer = set_up(lite, actor)
    critic, critic_optimizer = set_up(lite, critic)
    for x, y in batches(lite):
        for model, optimizer in [(actor, actor_optimizer), (critic, critic_optimizer)]:
            optimizer.zero_grad()
            lite.backward(mse(model, x, y), model=model)
            optimizer.step()
    return lite.full_state_dict(actor), lite.full_state_dict(critic)
