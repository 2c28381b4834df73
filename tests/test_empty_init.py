"""Weights that `init_module(empty_init=True)` leaves unset are initialized, loaded or refused."""

import copy
import pickle

import pytest
import torch
from torch import nn

from lite import LightningLite, MisconfigurationException
from tests.support import Cases, assert_close

cases = Cases()
STRATEGIES = ["ddp", "ddp_sharded", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3"]
TOKENS = torch.tensor([[0, 1, 2]])


def build():
    return nn.Sequential(nn.Embedding(5, 8, padding_idx=0), nn.Linear(8, 400), nn.LayerNorm(400), nn.Linear(400, 300))


class Gate(nn.Module):
    """It has no `reset_parameters`."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.gate = nn.Parameter(torch.empty(2))
        nn.init.normal_(self.gate)
        self.gate.data.mul_(-0.5)

    def forward(self, x):
        return self.linear(x) * self.gate


def empty(lite, make=build):
    with lite.init_module(empty_init=True):
        return make()


def one_step(model, optimizer, backward):
    backward(model(TOKENS).square().mean())
    optimizer.step()


@cases.add
def trains_from_reset_parameters(lite):
    torch.manual_seed(lite.global_rank)
    net = empty(lite)
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
    one_step(model, optimizer, lite.backward)
    torch.manual_seed(0)
    plain = build()
    one_step(plain, torch.optim.SGD(plain.parameters(), lr=0.1), torch.Tensor.backward)
    assert_close(lite.full_state_dict(model), plain.state_dict(), 1e-6)


@cases.add
def keeps_what_was_loaded(lite):
    model = lite.setup(empty(lite))
    model.load_state_dict({"1.weight": torch.ones(400, 8)}, strict=False)
    weights = lite.full_state_dict(model)
    assert weights["1.weight"].eq(1).all()
    assert 0 < weights["1.bias"].abs().max() <= 8**-0.5


@cases.add
def keeps_loaded_values_that_are_not_finite(lite):
    saved = {"weight": torch.full((3, 3), torch.nan), "bias": torch.tensor([-torch.inf, 0, torch.inf])}
    early, late = (empty(lite, lambda: nn.Linear(3, 3)) for _ in range(2))
    with lite.whole_weights(early):
        early.load_state_dict(saved)
    early, late = lite.setup(early), lite.setup(late)
    late.load_state_dict(saved)
    for model in (early, late):
        torch.testing.assert_close(lite.full_state_dict(model), saved, equal_nan=True)


@cases.add
def refuses_a_weight_that_nothing_sets(lite):
    model = lite.setup(empty(lite, Gate))
    for use in (lambda: model(torch.ones(2)), lambda: lite.full_state_dict(model)):
        with pytest.raises(MisconfigurationException, match=r"\['gate'\] were never initialized or loaded"):
            use()
    model.load_state_dict({"gate": torch.ones(2)}, strict=False)
    assert model(torch.ones(2)).isfinite().all()


@cases.add
def refuses_a_parametrized_weight_that_was_not_loaded(lite):
    model = lite.setup(empty(lite, lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))))
    with pytest.raises(MisconfigurationException, match=r"original1'\] were never initialized or loaded"):
        model(torch.ones(4))


@cases.add
def two_models_get_different_weights(lite):
    first, second = (lite.setup(empty(lite, lambda: nn.Linear(4, 4))) for _ in range(2))
    assert not torch.equal(lite.full_state_dict(first)["weight"], lite.full_state_dict(second)["weight"])


@pytest.mark.parametrize("name", cases)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_on_two_ranks(strategy, name):
    assert cases.results(name, strategy=strategy) == [None, None]


@pytest.mark.parametrize(
    "case", [trains_from_reset_parameters, keeps_what_was_loaded, refuses_a_weight_that_nothing_sets]
)
def test_on_one_process(case):
    case(LightningLite("cpu"))


def test_copies_and_attention_layers_are_initialized():
    lite = LightningLite("cpu", precision="bf16-true")
    layer = empty(lite, lambda: nn.TransformerEncoderLayer(8, 2, 8))
    model = lite.setup(nn.Sequential(copy.deepcopy(layer), copy.deepcopy(layer)))
    assert all(0 <= weight.abs().max() <= 1 for weight in model.state_dict().values())


def test_unset_weights_reach_neither_a_step_nor_a_file(tmp_path):
    lite = LightningLite("cpu")
    net = empty(lite, Gate)
    model, optimizer = lite.setup(net, torch.optim.SGD(net.parameters()))
    lite.backward(net(torch.ones(2)).sum())  # past the wrapper
    for use in (optimizer.step, lambda: lite.save({"model": model}, tmp_path / "checkpoint")):
        with pytest.raises(MisconfigurationException, match="never initialized"):
            use()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("loads", [False, True])
def test_a_models_own_initialization_that_was_skipped_gets_a_note(loads, capsys):
    def customized():
        layer = nn.Linear(2, 2)
        nn.init.normal_(layer.weight, std=0.02)
        return layer

    lite = LightningLite("cpu")
    model = lite.setup(empty(lite, customized))
    if loads:
        model.load_state_dict(customized().state_dict())
    model(torch.ones(2))
    assert ("skipped Linear's own initialization" in capsys.readouterr().err) != loads


def test_a_models_own_initializer_that_runs_after_setup_gets_no_note(capsys):
    class Customized(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.init_weights()

        def init_weights(self):
            nn.init.uniform_(self.weight, 5, 6)

    lite = LightningLite("cpu")
    model = lite.setup(empty(lite, Customized))
    model.init_weights()
    assert model(torch.ones(2)).min() > 9
    assert capsys.readouterr().err == ""


def test_a_bias_that_is_set_by_hand_to_minus_infinity_stays():
    lite, bias = LightningLite("cpu"), torch.tensor([-torch.inf, 0.0])
    net = empty(lite, lambda: nn.Linear(2, 2))
    net.bias.data.copy_(bias)
    assert_close(lite.setup(net)(torch.zeros(2)), bias)
    assert b"lite." not in pickle.dumps(net)


def test_loaded_weights_that_are_not_finite_stay():
    lite = LightningLite("cpu")
    model = lite.setup(empty(lite, lambda: nn.Linear(2, 2)))
    model.load_state_dict({"weight": torch.full((2, 2), torch.nan), "bias": torch.zeros(2)})
    assert model(torch.ones(2)).isnan().all()


@pytest.mark.parametrize("copied", [False, True])
def test_a_model_that_is_neither_set_up_nor_loaded_is_initialized_at_its_first_call(copied):
    teacher = empty(LightningLite("cpu"))
    if copied:
        teacher = copy.deepcopy(teacher)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="called before it was loaded or set up"):
        output = teacher(TOKENS)
    torch.manual_seed(0)
    assert_close(output, build()(TOKENS))
    assert b"_initialize_at_first_call" not in pickle.dumps(teacher)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_model_that_is_not_set_up_is_refused_until_it_has_values(backend):
    torch.compiler.reset()
    teacher = empty(LightningLite("cpu"))
    compiled = torch.compile(teacher, backend=backend, fullgraph=True)
    with pytest.raises(RuntimeError, match="called before it was loaded or set up"):
        compiled(TOKENS)
    student = build()
    for own, other in zip(teacher.parameters(), student.parameters(), strict=True):
        own.data.copy_(other)
    assert_close(compiled(TOKENS), student(TOKENS))


def test_layers_that_a_constructor_has_copied_are_initialized_too():
    encoder = empty(
        LightningLite("cpu"), lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2)
    )
    with pytest.warns(UserWarning, match="called before"), torch.no_grad():
        assert encoder.eval()(torch.ones(1, 2, 8)).isfinite().all()


def test_a_model_that_is_not_set_up_refuses_a_weight_that_nothing_sets(tmp_path, recwarn):
    lite = LightningLite("cpu")
    teacher = empty(lite, Gate)
    with pytest.raises(MisconfigurationException, match=r"\['Gate.gate'\] were never initialized or loaded"):
        teacher(torch.ones(2))
    saved = Gate()
    torch.save(saved.state_dict(), tmp_path / "weights")
    lite.load_raw(tmp_path / "weights", teacher)
    assert b"_initialize_at_first_call" not in pickle.dumps(teacher)
    assert_close(teacher(torch.ones(2)), saved(torch.ones(2)))
    assert not recwarn
