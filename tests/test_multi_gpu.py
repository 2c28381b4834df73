"""`make gpu-test` runs these over NCCL. On a machine with one CUDA device, up to four ranks share it.

With LITE_TEST_PRETEND_GPUS=4 they run on CPU processes, which checks the tests themselves.
"""

import math
import os
import time
from functools import partial
from itertools import combinations

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lite import CollectiveError, LightningLite
from lite.strategy import make_strategy
from tests.conformance import test_strict_nccl
from tests.conformance.scenarios import SCENARIOS, prepare
from tests.conformance.test_resume import run, with_dropout
from tests.conformance.test_same_answer import REFUSED, TOLERANCES, reference
from tests.shared_gpu import MOST_RANKS, share_the_gpu
from tests.support import ROOT, assert_close, run_python, write_script

PRETENDED = int(os.environ.get("LITE_TEST_PRETEND_GPUS", "0"))
IS_SHARED = not PRETENDED and torch.cuda.device_count() == 1
COUNT = MOST_RANKS if IS_SHARED else PRETENDED or torch.cuda.device_count()
ACCELERATOR = "cpu" if PRETENDED else "cuda"
pytestmark = [pytest.mark.skipif(COUNT < 2, reason="needs a CUDA device"), pytest.mark.timeout(1200)]
if not PRETENDED:
    pytestmark.append(pytest.mark.gpu)
STRATEGIES = ["ddp", "ddp_sharded", "fsdp", "deepspeed_stage_2", "deepspeed_stage_3"]
MESHES = [axes for size in (1, 2, 3) for axes in combinations(["replicate", "shard", "tensor", "pipeline"], size)]


@pytest.fixture(autouse=True)
def enough_devices(monkeypatch):
    if IS_SHARED:
        share_the_gpu(monkeypatch)


def on_gpus(strategy="ddp", devices=2, timeout=300, **options):
    """The ranks are spawned, since this process may have started CUDA."""
    if isinstance(devices, int) and devices > COUNT:
        pytest.skip(f"needs {devices} CUDA devices")
    strategy = make_strategy(strategy) if isinstance(strategy, str) else strategy
    strategy.start_method = "spawn"
    return LightningLite(ACCELERATOR, strategy, devices, timeout=timeout, **options)


def run_scenarios(lite, names):
    assert PRETENDED or "nccl" in dist.get_backend()
    return {name: SCENARIOS[name](lite) for name in names}


@pytest.mark.parametrize("devices", [2, 3, 4])
@pytest.mark.parametrize("strategy", TOLERANCES)
def test_same_answer(strategy, devices):
    names = [name for name in SCENARIOS if not strategy.startswith(REFUSED.get(name, ()))]
    results = on_gpus(strategy, devices).launch(run_scenarios, names)
    assert_close(results, {name: reference(name) for name in names}, 1e-5)


def train_a_llama(lite):
    from tests.conformance import mesh_models  # it imports transformers, which the other tests' ranks do not need

    model, optimizer = mesh_models.prepare(lite, mesh_models.llama)
    for window in lite.accumulate(lite.setup_dataloaders(DataLoader(mesh_models.tokens(), 2)), samples=8):
        lite.forward_backward(window, lambda batch: mesh_models.loss_of(model, batch))
        lite.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
    return dict(lite.full_state_dict(model))


@pytest.mark.parametrize("axes", MESHES, ids=" ".join)
def test_a_mesh_trains_as_one_process_does(axes):
    from tests.conformance import mesh_models

    devices = 2 ** len(axes)
    weights = on_gpus("mesh:" + ",".join(f"{axis}=2" for axis in axes), devices).launch(train_a_llama)
    assert_close(weights, mesh_models.train_plainly(mesh_models.llama)[0], 1e-5)


@pytest.mark.parametrize("devices", [2, 4])
def test_experts(devices):
    from tests.conformance.expert_models import mixtral, train_plainly, trained

    assert_close(on_gpus("mesh:expert=2", devices).launch(partial(trained, mixtral)), train_plainly(mixtral), 1e-4)


@pytest.mark.parametrize(("make_strategy", "devices"), test_strict_nccl.JOBS)
def test_what_the_strict_backend_runs(make_strategy, devices, tmp_path):
    result = on_gpus(make_strategy(), devices).launch(test_strict_nccl.whole_run, tmp_path)
    assert_close(result, test_strict_nccl.reference(), 1e-5)


@pytest.mark.skipif(IS_SHARED, reason="needs two CUDA devices")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_devices_in_another_order_than_the_local_ranks(strategy):
    names = ["sgd_with_momentum"]
    results = on_gpus(strategy, [COUNT - 1, 0]).launch(run_scenarios, names)
    assert_close(results, {name: reference(name) for name in names}, 1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 1e-2), (16, 2e-3)])
@pytest.mark.parametrize("devices", [2, 4])
def test_lower_precision_stays_near(precision, tolerance, strategy, devices):
    name = "windows_with_a_filler_and_clipping"
    weights = on_gpus(strategy, devices, precision=precision).launch(run_scenarios, [name])[name]
    assert_close({key: value.float() for key, value in weights.items()}, dict(reference(name)), tolerance)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("devices", [2, 4])
def test_a_resume_is_bit_identical(strategy, sharded, devices, tmp_path):
    straight = on_gpus(strategy, devices).launch(run, 7, save=[(3, tmp_path / "c", sharded)], model=with_dropout)
    assert_close(on_gpus(strategy, devices).launch(run, 7, tmp_path / "c", model=with_dropout), straight)


def talk(lite):
    own = torch.full((1 + lite.global_rank,), float(lite.global_rank), device=lite.device)
    large = torch.full((1 << 20,), float(lite.global_rank), device=lite.device)
    results = [lite.all_gather(own[0]), lite.all_concat(own), lite.all_reduce(large)[:1], lite.broadcast(own, 1)]
    assert all(result.device.type == ACCELERATOR for result in results)
    large[0] = math.nan if lite.global_rank else 0
    assert lite.all_reduce(large, reduce_op="max")[0].isnan()
    return [result.tolist() for result in results]


@pytest.mark.parametrize("devices", [2, 4])
def test_collectives(devices):
    ranks = list(range(devices))
    joined = [rank for rank in ranks for _ in range(1 + rank)]
    assert on_gpus(devices=devices).launch(talk) == [ranks, joined, [(devices - 1) / 2], [1, 1]]


def save_in_the_background(lite, path):
    model, optimizer = prepare(lite)
    lite.save({"model": model, "optimizer": optimizer}, path, sharded=True, blocking=False)
    lite.load(path, {"model": model, "optimizer": optimizer})
    others = [index for index in range(torch.cuda.device_count()) if index != lite.device.index]
    return lite.all_concat([any(torch._C._cuda_hasPrimaryContext(index) for index in others)])


def test_a_background_save_touches_no_other_ranks_gpu(tmp_path):
    assert on_gpus("fsdp").launch(save_in_the_background, tmp_path / "c") == [False, False]


def reduce_with_a_late_rank(lite, seconds):
    time.sleep(seconds * lite.global_rank)
    total = torch.ones(1, device=lite.device)
    dist.all_reduce(total)
    return total.item()


def test_the_watchdog_lets_a_slow_rank_live_and_ends_a_wait_at_the_timeout():
    assert on_gpus().launch(reduce_with_a_late_rank, 10) == 2
    with pytest.raises(CollectiveError, match=r"(?s)which is the `timeout`.*rank 1: running at .*test_multi_gpu.py"):
        on_gpus(timeout=45).launch(reduce_with_a_late_rank, 600)


def test_doctor_under_torchrun():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={COUNT}"]
    output = run_python(*torchrun, "-m", "lite", "doctor").stdout
    assert f"One job of {COUNT} processes on 1 machine" in output and ACCELERATOR in output


def test_ranks_that_each_see_one_gpu(tmp_path):
    source = f"""
        import os
        if not {IS_SHARED}:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES") or "0,1"
            os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(os.environ["LOCAL_RANK"])]

        from lite import LightningLite
        from tests.conformance.scenarios import SCENARIOS

        lite = LightningLite("{ACCELERATOR}", "deepspeed_stage_3")
        lite.save(lite.launch(SCENARIOS["sgd_with_momentum"]), "weights.pt")
    """
    env = {"PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{ROOT}"}
    run_python("-m", "lite", "run", "--devices=2", write_script(tmp_path, source), cwd=tmp_path, env=env)
    assert_close(dict(torch.load(tmp_path / "weights.pt", "cpu")), dict(reference("sgd_with_momentum")), 1e-5)
