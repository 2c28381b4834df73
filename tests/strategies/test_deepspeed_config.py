"""DeepSpeedStrategy's arguments and config files."""

import json
import re
import sys

import pytest
import torch

from lite import LightningLite, MisconfigurationException
from lite.strategies import DeepSpeedStrategy
from tests.conformance.plain import Plain
from tests.conformance.scenarios import Net, prepare, train
from tests.support import assert_close, on_ranks

#: In the style of the files that Hugging Face's guides hand out.
WITH_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "SGD", "params": {"lr": "auto", "momentum": 0.9}},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "none"},
        "overlap_comm": True,
        "reduce_bucket_size": "auto",
        "sub_group_size": 1e9,
        "stage3_param_persistence_threshold": "auto",
        "stage3_max_live_parameters": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "steps_per_print": 2000,
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "wall_clock_breakdown": False,
}


def engine_config(strategy, **options):
    return LightningLite("cpu", strategy, 2, **options).strategy.engine_config(Net())


@pytest.mark.parametrize(
    ("name", "stage", "offloads"),
    [
        ("deepspeed", 2, []),
        ("deepspeed_stage_1", 1, []),
        ("deepspeed_stage_2", 2, []),
        ("deepspeed_stage_3", 3, []),
        ("deepspeed_stage_2_offload", 2, ["offload_optimizer"]),
        ("deepspeed_stage_3_offload", 3, ["offload_optimizer", "offload_param"]),
    ],
)
def test_strategy_names(name, stage, offloads):
    zero = engine_config(name)["zero_optimization"]
    assert zero["stage"] == stage
    assert {key: section["device"] for key, section in zero.items() if "offload" in key} == dict.fromkeys(
        offloads, "cpu"
    )


def test_keywords_reach_the_engine_and_the_users_dict_is_left_alone():
    given = {"zero_optimization": {"stage": 1}}
    config = engine_config(DeepSpeedStrategy(config=given, logging_batch_size_per_gpu=8, reduce_bucket_size=64))
    assert config["train_micro_batch_size_per_gpu"] == 8
    assert config["zero_optimization"].items() >= {"stage": 1, "reduce_bucket_size": 64}.items()
    assert given == {"zero_optimization": {"stage": 1}}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_trains(encoding, tmp_path):
    path = tmp_path / "config.json"
    path.write_bytes(json.dumps(WITH_AUTO, indent=2).replace("\n", "\r\n").encode(encoding))
    results = on_ranks(lambda lite: train(lite, *prepare(lite), epochs=1), strategy=DeepSpeedStrategy(config=path))
    assert_close(results, [train(Plain(), *prepare(Plain()), epochs=1)] * 2, 1e-5)


def test_gradient_clipping_in_the_config_is_applied():
    plain, (model, optimizer) = Plain(), prepare(Plain())
    expected = train(plain, model, optimizer, lambda: plain.clip_gradients(model, optimizer, max_norm=0.3), epochs=1)
    strategy = DeepSpeedStrategy(config={"gradient_clipping": 0.3})
    assert_close(on_ranks(lambda lite: train(lite, *prepare(lite), epochs=1), strategy=strategy), [expected] * 2, 1e-5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\r\n"a": 1,\r\n"b": ,\r\n}', "line 3"),
        (b"[]", "is a list"),
        (b"", "line 1"),
        (None, "Cannot read"),
        (b'{"zero_optimization": {"stage": 3}, "zero_optimization": {}}', "`zero_optimization` is .* twice"),
        (b'{"zero_optimization": {"stage": 3, "stage": 2}}', "`stage` is .* twice"),
    ],
)
def test_a_file_that_does_not_parse(content, message, tmp_path):
    if content is not None:
        (tmp_path / "c.json").write_bytes(content)
    with pytest.raises(MisconfigurationException, match=message):
        DeepSpeedStrategy(config=str(tmp_path / "c.json"))


@pytest.mark.parametrize(
    ("keywords", "config", "precision", "message"),
    [
        ({"stage": 3}, {"zero_optimization": {"stage": 2}}, 32, "`zero_optimization.stage` = 2"),
        ({"offload_optimizer": False}, WITH_AUTO, 32, "offload_optimizer.device"),
        ({"max_live_parameters": 5}, WITH_AUTO, 32, "max_live_parameters"),
        ({"logging_batch_size_per_gpu": 4}, {"train_micro_batch_size_per_gpu": 2}, 32, "train_micro_batch_size"),
        ({"logging_batch_size_per_gpu": 4}, {"train_batch_size": 4}, 32, "train_batch_size"),
        ({}, {"bf16": {"enabled": True}}, 32, "bf16.enabled"),
        ({}, {"fp16": {"enabled": False}}, 16, "fp16.enabled"),
        ({}, {"gradient_accumulation_steps": 4}, 32, "lite.accumulate"),
        ({}, {"gradient_clipping": "high"}, 32, "gradient_clipping"),
        ({}, {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}}}, 32, "scheduler"),
        ({}, {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}}, 32, "scheduler"),
        ({}, {"data_types": {"buffer_dtype": "bf16"}}, "bf16-true", "buffer_dtype"),
        ({}, {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}}, 32, "zero_hpz_partition_size"),
        ({}, {"zero_optimization": 3}, 32, "must be a section"),
        ({}, {"zero_optimization": {"overlap_com": True}}, 32, "overlap_com"),
        ({}, {"zero_optimisation": {"stage": 3}}, 32, "Did you mean `zero_optimization`"),
        ({}, {"stage": 3}, 32, "Move it into `zero_optimization`"),
        ({}, {"zero_optimization": {"offload_optimizer": {"Device": "cpu"}}}, 32, "offload_optimizer.Device"),
        ({}, {"zero_optimization": {"offload_param": {"devcie": "cpu"}}}, 32, "Did you mean `device`"),
        ({}, {"zero_optimization": {"Stage": 3}}, 32, "Stage"),
        ({}, {"BF16": {"enabled": True}}, 32, "Write it as `bf16`"),
        ({}, {"fp16": {"enable": True}}, 32, "fp16.enable"),
        ({}, {"amp": {"Enabled": True}}, 32, "Write it as `enabled`"),
        ({}, {"optimizer": {"parameters": {"lr": 0.5}}}, 32, "optimizer.parameters"),
        ({}, {"zero_optimization": {"max_reuse_distance": 1, "stage3_max_reuse_distance": 2}}, 32, "stage3_max_reuse"),
        ({"stage": 0}, None, 32, "'ddp'"),
        ({"stage": 2, "offload_parameters": True}, None, 32, "stage=3"),
        ({"offload_optimizer": True, "offload_optimizer_device": "nvme"}, None, 32, "nvme"),
        ({"overlap_com": True}, None, 32, "Did you mean 'overlap_comm'"),
        ({}, None, "16-true", "'ddp'"),
        ({}, None, 64, "'ddp'"),
    ],
)
def test_refused_before_any_process_starts(keywords, config, precision, message):
    with pytest.raises(MisconfigurationException, match=re.escape(message)):
        LightningLite("cpu", DeepSpeedStrategy(config=config, **keywords), 2, precision=precision)


@pytest.mark.parametrize(
    ("section", "key"), [({"type": "AdamW"}, "optimizer.type"), ({"params": {"lr": 0.5}}, "optimizer.params.lr")]
)
def test_the_config_may_not_contradict_the_scripts_optimizer(section, key):
    with pytest.raises(MisconfigurationException, match=key):
        LightningLite("cpu", DeepSpeedStrategy(config={"optimizer": section})).launch(prepare)


def test_mixed_precision_leaves_the_engine_in_fp32():
    config = engine_config(DeepSpeedStrategy(config={"bf16": {"enabled": True}}), precision="bf16")
    assert not config["bf16"]["enabled"]
    assert engine_config("deepspeed", precision="bf16-true")["bf16"]["enabled"]


def test_the_cpu_is_used_although_deepspeed_has_chosen_another_device(monkeypatch):
    LightningLite("cpu", "deepspeed")
    from deepspeed.accelerator import real_accelerator

    class Gpu:
        def device_name(self):
            return "cuda"

    monkeypatch.setattr(real_accelerator, "ds_accelerator", Gpu())
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")
    weights = LightningLite("cpu", "deepspeed").launch(lambda lite: train(lite, *prepare(lite), epochs=1))
    assert weights["head.bias"].device == torch.device("cpu")


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(MisconfigurationException, match=re.escape("lite-torch[deepspeed]")):
        LightningLite("cpu", "deepspeed")
