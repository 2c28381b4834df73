"""A plan against the same job on real CPU ranks."""

import weakref

import pytest
import torch
import transformers

from lite.planning import estimate as estimating
from lite.planning.adapter import forget_meshes
from lite.planning.estimate import Setting, estimate
from lite.planning.meter import Meter
from lite.planning.models import load_example
from lite.strategies.mesh import MeshStrategy
from tests.support import on_ranks

TOKENS = 512
MICRO_BATCHES = 4
SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def without_earlier_meshes():
    forget_meshes()
    yield
    forget_meshes()


def config_of(kind, layers):
    options = {**SMALL, "vocab_size": 2048, "num_hidden_layers": layers}
    if kind == "experts":
        return transformers.MixtralConfig(**options, num_local_experts=4)
    return transformers.LlamaConfig(**options, tie_word_embeddings=kind == "tied")


def planned(config, folder, sizes, precision="32-true", checkpointing=False, devices=2, per_machine=2):
    config.save_pretrained(folder)
    example = load_example(str(folder), TOKENS, 1)
    return estimate(Setting(example, devices, per_machine, precision, "adamw", MICRO_BATCHES), sizes, checkpointing)


class RealMeter(Meter):
    def run(self, operator, args, kwargs):
        return operator(*args, **kwargs)


def second_step(lite, config, keep_logits):
    """The peak by torch's tracker, and the bytes sent."""
    meter = RealMeter(devices_per_machine=lite.world_size)
    steps = MICRO_BATCHES // lite.data_parallel_size
    torch.manual_seed(0)
    ids = torch.randint(config.vocab_size, (1, TOKENS))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    with meter, meter.memory.following_resizes():
        model = transformers.AutoModelForCausalLM.from_config(config)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, foreach=True)
        model, optimizer = lite.setup(model, optimizer, keep_logits=keep_logits)
        for window in lite.accumulate([batch] * steps * 2, steps):
            meter.begin_step()
            lite.forward_backward(window, lambda batch: model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    return max(meter.peaks.values()), sum(costs["within"] for costs in meter.costs.values())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "layers", "sizes", "precision", "checkpointing", "keep_logits"),
    [
        ("dense", 2, {"shard": 2}, "32-true", False, True),
        slow("dense", 2, {"shard": 2}, "32-true", True, False),
        slow("dense", 2, {"replicate": 2}, "32-true", False, True),
        slow("dense", 2, {"tensor": 2}, "32-true", False, False),
        slow("dense", 2, {"context": 2}, "32-true", False, True),
        slow("tied", 4, {"pipeline": 2}, "32-true", False, True),
        slow("dense", 4, {"pipeline": 2, "shard": 2}, "32-true", True, True),
        slow("dense", 2, {"shard": 2}, "bf16-mixed", False, True),
        slow("dense", 2, {"shard": 2}, "bf16-mixed", True, False),
        slow("experts", 2, {"shard": 2, "expert": 2}, "32-true", False, True),
    ],
    ids=str,
)
def test_a_plan_matches_a_real_run(tmp_path, kind, layers, sizes, precision, checkpointing, keep_logits):
    config = config_of(kind, layers)
    devices = 4 if {"pipeline", "shard"} <= sizes.keys() else 2
    policy = {transformers.models.llama.modeling_llama.LlamaDecoderLayer} if checkpointing else None
    strategy = MeshStrategy(**{"shard": 1, **sizes}, activation_checkpointing_policy=policy, start_method="fork")
    options = {"strategy": strategy, "devices": devices, "precision": precision, "check_replicas": False}
    ranks = on_ranks(second_step, config, keep_logits, **options)
    stages = planned(config, tmp_path, sizes, precision, checkpointing, devices, devices)[keep_logits]
    tolerance = 0.05 if kind != "experts" and precision == "32-true" else 0.15
    expected = [stages[rank * len(stages) // devices] for rank in range(devices)]
    peaks, sent = zip(*ranks, strict=True)
    assert [needs.peak for needs in expected] == pytest.approx(peaks, rel=tolerance)
    assert sum(needs.within for needs in expected) == pytest.approx(sum(sent), rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "checkpointing"), [({"shard": 2}, True), ({"shard": 2}, False), ({"pipeline": 2}, False)]
)
def test_a_few_blocks_give_the_figures_of_all(tmp_path, monkeypatch, sizes, checkpointing):
    config = config_of("dense", 18)
    short = planned(config, tmp_path, sizes, "bf16-mixed", checkpointing)
    monkeypatch.setattr(estimating, "_SHORT", 100)
    whole = planned(config, tmp_path, sizes, "bf16-mixed", checkpointing)
    for keep_logits, stages in whole.items():
        assert short[keep_logits] == [pytest.approx(needs, rel=1e-3) for needs in stages]


@pytest.mark.slow
def test_the_stages_that_are_left_out_need_less(tmp_path, monkeypatch):
    config = config_of("dense", 10)
    measured = planned(config, tmp_path, {"pipeline": 5}, devices=5, per_machine=5)[True]
    monkeypatch.setattr(estimating._Mesh, "_is_outdone", lambda *arguments: False)
    stages = planned(config, tmp_path, {"pipeline": 5}, devices=5, per_machine=5)[True]
    assert len(measured) < len(stages)
    most_of_each = [max(column) for column in zip(*stages, strict=True)]
    assert [max(column) for column in zip(*measured, strict=True)] == pytest.approx(most_of_each, rel=1e-3)


def test_attention_with_narrower_values_keeps_no_matrix(tmp_path):
    heads = 32
    widths = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
    sizes = SMALL | {"num_attention_heads": heads, "num_key_value_heads": heads, "vocab_size": 64}
    config = transformers.DeepseekV3Config(**sizes, **widths, num_hidden_layers=1)
    (needs,) = planned(config, tmp_path, {"shard": 2})[True]
    assert needs.peak < heads * TOKENS * TOKENS * 4


def recomputed_inputs_left(lite):
    model = transformers.LlamaForCausalLM(config_of("dense", 1))
    inputs = []
    model.model.layers[0].post_attention_layernorm.register_forward_hook(
        lambda layer, args, output: inputs.append(weakref.ref(output))
    )
    model = lite.setup(model)
    ids = torch.ones(1, 8, dtype=torch.int64)
    for _ in range(2):  # the first step has the trials
        inputs.clear()
        lite.backward(model(input_ids=ids, labels=ids).loss)
    return [reference() is not None for reference in inputs]


@pytest.mark.slow
def test_the_tensor_axis_keeps_nothing_of_a_recomputed_block():
    policy = {transformers.models.llama.modeling_llama.LlamaDecoderLayer}
    strategy = MeshStrategy(tensor=2, activation_checkpointing_policy=policy, start_method="fork")
    assert on_ranks(recomputed_inputs_left, strategy=strategy) == [[False, False]] * 2


def test_traffic_is_that_of_a_ring_over_the_machines(tmp_path):
    config = config_of("dense", 2)
    (needs,) = planned(config, tmp_path, {"replicate": 4}, devices=4)[True]
    whole = sum(weight.nbytes for weight in transformers.LlamaForCausalLM(config).parameters())
    assert (needs.weights, needs.gradients, needs.optimizer) == pytest.approx((whole, whole, 2 * whole), rel=0.02)
    all_reduce = 2 * whole * 3 / 4
    assert (needs.within, needs.between) == pytest.approx((all_reduce / 2, all_reduce / 2), rel=1e-3)
