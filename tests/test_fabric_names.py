"""The names, error types and habits that scripts bring along from Fabric."""

import os
import pickle
from functools import partial

import pytest
import torch
from lightning_utilities.core.rank_zero import rank_zero_only as shared_rank_zero_only
from torch import nn
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy
from torch.utils.data import DataLoader

from lite import Fabric, LightningLite, MisconfigurationException, seed_everything
from lite.accelerators import CPUAccelerator, CUDAAccelerator
from lite.fabric.policies import layers_chosen_by
from lite.plugins import BitsandbytesPrecision, TransformerEnginePrecision
from lite.plugins.collectives import TorchCollective
from lite.precision import PrecisionPlugin
from lite.runtime.peaks import peak_by_name
from lite.strategies import DDPStrategy, FSDPStrategy, register_strategy
from lite.strategy import make_strategy
from lite.utilities import (
    AttributeDict,
    ThroughputMonitor,
    measure_flops,
    move_data_to_device,
    rank_zero_info,
    rank_zero_only,
)
from tests.launch.preloaded import run_python
from tests.support import assert_close, on_ranks, write_script


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def net():
    return nn.Sequential(nn.Linear(2, 4), Block(), Block())


def test_the_members_of_the_object_and_its_strategy():
    def run(fabric):
        strategy = fabric.strategy
        strategy.barrier("named") if fabric.is_global_zero else fabric.barrier("named")
        return type(fabric.accelerator), strategy.root_device, strategy.precision.precision

    assert Fabric is LightningLite
    expected = (CPUAccelerator, torch.device("cpu"), "bf16-mixed")
    assert on_ranks(run, accelerator=CPUAccelerator(), precision="bf16") == [expected] * 2
    assert CPUAccelerator.is_available()
    assert CUDAAccelerator.auto_device_count() == torch.cuda.device_count()
    assert CUDAAccelerator.is_available() == (torch.cuda.device_count() > 0)


def test_a_script_may_use_those_names_for_things_of_its_own():
    lite = LightningLite("cpu")
    lite.accelerator = "mine"
    lite.strategy.precision = 16
    assert (lite.accelerator, lite.strategy.precision) == ("mine", 16)


def test_fabrics_strategy_names_are_lites_own():
    with pytest.raises(MisconfigurationException, match="one of Lite's own"):
        register_strategy("fsdp_cpu_offload", DDPStrategy)
    assert make_strategy("fsdp_cpu_offload").cpu_offload


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: BitsandbytesPrecision("nf4", torch.bfloat16), "precision='bf16-true'"),
        (TransformerEnginePrecision, "precision='bf16-mixed'"),
        (lambda: type("Mine", (CUDAAccelerator,), {}), "no custom accelerators"),
    ],
)
def test_what_lite_cannot_offer_says_what_to_do(make, advice):
    with pytest.raises(MisconfigurationException, match=advice):
        make()


def with_optimizer(fabric):
    model = nn.Linear(1, 1)
    return fabric.setup(model, torch.optim.SGD(model.parameters()))


def load_another_state(fabric, state):
    fabric.save("saved", {"model": nn.Linear(1, 1)})
    fabric.load("saved", state)


MISTAKES = {
    "strategy": (ValueError, lambda fabric: Fabric(strategy="dpp")),
    "accelerator": (ValueError, lambda fabric: Fabric(accelerator="cup")),
    "precision": (ValueError, lambda fabric: Fabric(precision=8)),
    "num_nodes": (ValueError, lambda fabric: Fabric(num_nodes=0)),
    "no devices": (ValueError, lambda fabric: Fabric(devices=0)),
    "type of devices": (TypeError, lambda fabric: Fabric(devices=1.5)),
    "type of plugin": (TypeError, lambda fabric: Fabric(plugins=[object()])),
    "two plugins": (ValueError, lambda fabric: Fabric(plugins=[PrecisionPlugin(), PrecisionPlugin()])),
    "plugin and precision": (ValueError, lambda fabric: Fabric(precision=64, plugins=PrecisionPlugin())),
    "absent hardware": (RuntimeError, lambda fabric: Fabric(accelerator="mps")),
    "setup before launch": (RuntimeError, lambda fabric: Fabric("cpu", devices=2).setup(net())),
    "barrier before launch": (RuntimeError, lambda fabric: Fabric("cpu", devices=2).barrier()),
    "launch of a value": (TypeError, lambda fabric: fabric.launch(1)),
    "launch without argument": (TypeError, lambda fabric: fabric.launch(lambda: None)),
    "spawn without function": (TypeError, lambda fabric: Fabric("cpu", "ddp_spawn", 2).launch()),
    "model twice": (ValueError, lambda fabric: fabric.setup(fabric.setup(net()))),
    "optimizer twice": (ValueError, lambda fabric: fabric.setup_optimizers(with_optimizer(fabric)[1])),
    "no optimizer": (ValueError, lambda fabric: fabric.setup_optimizers()),
    "no loader": (ValueError, lambda fabric: fabric.setup_dataloaders()),
    "list as loader": (TypeError, lambda fabric: fabric.setup_dataloaders([1])),
    "no limit": (ValueError, lambda fabric: fabric.clip_gradients(*with_optimizer(fabric))),
    "plain model": (TypeError, lambda fabric: fabric.no_backward_sync(net()).__enter__()),
    "marking a value": (TypeError, lambda fabric: fabric.setup(net()).mark_forward_method(1)),
    "seed": (ValueError, lambda fabric: seed_everything(-1)),
    "metric": (ValueError, lambda fabric: fabric.log("loss", torch.ones(2))),
    "type of filter": (TypeError, lambda fabric: fabric.save("saved", {"step": 1}, filter={"step": 1})),
    "key of filter": (ValueError, lambda fabric: fabric.save("saved", {"step": 1}, filter={"model": max})),
    "absent key": (KeyError, lambda fabric: load_another_state(fabric, {"step": 0})),
    "other model": (RuntimeError, lambda fabric: load_another_state(fabric, {"model": net()})),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_an_error_has_fabrics_type_too(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kind, mistake = MISTAKES[name]
    with pytest.raises(kind) as caught:
        mistake(Fabric("cpu"))
    assert isinstance(caught.value, MisconfigurationException)
    assert str(pickle.loads(pickle.dumps(caught.value))) == caught.value.args[0]


def test_a_filter_leaves_a_plain_value_alone(tmp_path):
    fabric = Fabric("cpu")
    state = {"step": 3, "sizes": {"kept": 1, "dropped": 2}}
    fabric.save(tmp_path / "saved", state, filter=dict.fromkeys(state, lambda name, value: name == "kept"))
    assert fabric.load(tmp_path / "saved") == {"step": 3, "sizes": {"kept": 1}}


def test_a_function_chooses_layers_as_in_torchs_first_fsdp():
    model = net()
    by_class = partial(transformer_auto_wrap_policy, transformer_layer_cls={Block})
    assert layers_chosen_by(by_class, model) == [model[1], model[2]]
    # A block's two layers leave it no weights of its own.
    by_size = partial(size_based_auto_wrap_policy, min_num_params=20)
    assert layers_chosen_by(by_size, model) == [model[1][0], model[1][2], model[2][0], model[2][2]]


@pytest.mark.parametrize("form", ["full", "sharded"])
def test_fsdp_takes_a_function_and_a_state_dict_type(form, tmp_path):
    def train(fabric, path):
        torch.manual_seed(0)
        model = net()
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for batch in fabric.setup_dataloaders(DataLoader(torch.randn(8, 2), 4 // fabric.world_size)):
            fabric.backward(model(batch).square().mean())
            optimizer.step()
        fabric.save(path, AttributeDict(model=model))
        return fabric.load(path)["model"]

    policy = partial(size_based_auto_wrap_policy, min_num_params=30)
    strategy = FSDPStrategy(auto_wrap_policy=policy, activation_checkpointing_policy=policy, state_dict_type=form)
    weights, _ = on_ranks(train, tmp_path / "two", strategy=strategy)
    assert_close(weights, train(Fabric("cpu"), tmp_path / "one"), 1e-6)
    assert (tmp_path / "two").is_dir() == (form == "sharded")


def test_an_attribute_dict_is_moved_saved_and_restored(tmp_path):
    fabric = Fabric("cpu")
    state = AttributeDict(step=1, batch=[torch.ones(1)])
    state.step += 1
    assert move_data_to_device(state, "meta").batch[0].is_meta
    assert not hasattr(state, "epoch")
    fabric.save(tmp_path / "saved", AttributeDict(state, best=AttributeDict(loss=0.5)))
    resumed = AttributeDict(step=0, best=AttributeDict(loss=9))
    fabric.load(tmp_path / "saved", resumed)
    assert (resumed.step, resumed.best.loss) == (2, 0.5)
    assert type(torch.load(tmp_path / "saved")["best"]) is dict  # so the file opens without Lite


def test_autosave_resumes_a_nested_attribute_dict_without_a_pickle(tmp_path):
    def run(fabric):
        best = AttributeDict(loss=8)
        saver = fabric.autosave(tmp_path, {"model": nn.Linear(1, 1), "progress": AttributeDict(best=best)}, every=1)
        best.loss /= 2
        saver.step()
        return best.loss

    assert [Fabric("cpu").launch(run) for _ in range(2)] == [4, 2]


def test_rank_zero_only_knows_the_rank_in_forked_processes(capfd):
    def run(fabric):
        rank_zero_info("from rank %d", fabric.global_rank)
        Fabric("cpu", devices=1)  # a job of one process inside a rank does not change it
        return rank_zero_only(lambda: "ran")(), shared_rank_zero_only.rank

    assert on_ranks(run) == [("ran", 0), (None, 1)]
    assert capfd.readouterr().err == "from rank 0\n"


def test_rank_zero_only_knows_the_rank_under_a_scheduler(monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 0)
    os.environ.update(SLURM_NTASKS="2", SLURM_PROCID="1", SLURM_STEP_ID="0")
    Fabric("cpu")
    assert rank_zero_only.rank == 1


def test_an_all_reduce_whose_result_is_dropped_overwrites_its_argument():
    def run(fabric):
        for _ in range(20):  # Python rewrites the instructions of a loop that runs often
            hits = torch.tensor([10, 30][fabric.global_rank])
            total = fabric.all_reduce(hits, reduce_op="sum")
            own = hits.item()
            fabric.all_reduce({"hits": hits, "number": 1}, reduce_op="sum")
        with pytest.raises(MisconfigurationException, match=r"drops the result of `all_reduce`.*int64 cannot hold"):
            fabric.all_reduce(hits)
        return total.item(), own, hits.item()

    assert on_ranks(run) == [(40, 10, 40), (40, 30, 40)]


def test_throughput_over_all_ranks():
    def run(fabric):
        model = fabric.setup(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 5, bias=False)))
        given, estimated = (ThroughputMonitor(fabric, window_size=2, available_flops=1000) for _ in range(2))
        lengths = fabric.setup_dataloaders(DataLoader([1, 1, 1, 1, 3, 3, 7, 7], 2))
        for step, _ in enumerate(fabric.accumulate(lengths, weight=torch.sum), start=1):
            given.update(time=2 * step, batches=step, samples=2 * step, lengths=8 * step, flops=100)
            estimated.update(time=2 * step, batches=step, samples=2 * step)
        del model
        return given.compute_and_log(), estimated.compute().get("device/mfu")

    (given, estimated), other_rank = on_ranks(run, strategy="fsdp")
    assert other_rank == ({}, None)
    totals = {"time": 4, "batches": 2, "samples": 4, "lengths": 16}
    rates = {"batches_per_sec": 0.5, "samples_per_sec": 1, "items_per_sec": 4, "flops_per_sec": 50}
    of_device = {f"device/{name}": rate for name, rate in rates.items()}
    of_job = {name: 2 * rate for name, rate in rates.items()}
    assert given == totals | of_device | of_job | {"tokens_per_sec": 10, "device/mfu": 0.05}
    assert estimated == pytest.approx(10 * 6 * 20 / 2000)


def test_throughput_refuses_totals_that_fall():
    monitor = ThroughputMonitor(Fabric("cpu"))
    monitor.update(time=1, batches=2, samples=2)
    with pytest.raises(ValueError, match="totals since the start"):
        monitor.update(time=2, batches=1, samples=1)


def test_flops_are_counted_and_peaks_are_found_by_name():
    model = nn.Linear(3, 5, device="meta")
    forward = partial(model, torch.ones(7, 3, device="meta"))
    assert measure_flops(model, forward) == 2 * 7 * 3 * 5
    assert measure_flops(model, forward, torch.sum) == 4 * 7 * 3 * 5
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A4000", "A100 MIG 1g"]
    assert [peak_by_name(name, torch.bfloat16) for name in names] == [989e12, 756e12, 312e12, None, None]


def test_under_lite_run_a_script_needs_no_launch(tmp_path):
    source = """
        import torch
        from torch.utils.data import DataLoader, DistributedSampler

        from lite import Fabric
        from lite.loggers import CSVLogger
        from lite.utilities import rank_zero_only

        report = rank_zero_only(print)
        report("before")
        fabric = Fabric(accelerator="cpu", loggers=CSVLogger(".", name=""))
        sampler = DistributedSampler(range(4), shuffle=False)  # this asks torch.distributed
        with fabric.rank_zero_first():
            data = torch.arange(4.0).view(4, 1)
        model = torch.nn.Linear(1, 1, bias=False)
        model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
        for batch in fabric.setup_dataloaders(DataLoader(data, 2, sampler=sampler)):
            fabric.backward(model(batch).mean())
        report(model.weight.grad.item())
        fabric.logger.log_metrics({"loss": 1}, 0)
    """
    result = run_python("-m", "lite", "run", "--devices=2", write_script(tmp_path, source), cwd=tmp_path)
    assert result.stdout == "before\n1.5\n"
    assert [path.read_text() for path in tmp_path.glob("version_*/*")] == ["step,loss\n0,1\n"]


@pytest.mark.parametrize("ending", ["pass", "fabric.launch(lambda fabric: fabric.barrier())"])
def test_under_lite_run_ddp_on_one_process_has_its_group_at_once(tmp_path, ending):
    source = f"""
        import torch.distributed as dist

        from lite import Fabric

        fabric = Fabric(accelerator="cpu")
        print(dist.get_world_size())
        {ending}
    """
    assert run_python("-m", "lite", "run", "--strategy=ddp", write_script(tmp_path, source)).stdout == "1\n"


@pytest.mark.parametrize("ending", ["pass", "dist.destroy_process_group()"])
def test_under_lite_run_a_script_may_still_start_torchs_group_itself(tmp_path, ending):
    """Lite's own group ends with the script: a thread of it that outlived Python would sometimes abort the process."""
    source = f"""
        import atexit
        import weakref

        import torch.distributed as dist

        atexit.register(lambda: fabric.print(own_group() is None))  # the first to be registered runs last

        from lite import Fabric
        from lite.runtime.launch.connection import Connection

        fabric = Fabric(accelerator="cpu")
        dist.init_process_group("gloo")
        fabric.print(fabric.launch(lambda fabric: fabric.all_reduce(1, reduce_op="sum").item()))
        own_group = weakref.ref(Connection.current.channel.group)
        {ending}
    """
    assert run_python("-m", "lite", "run", "--devices=2", write_script(tmp_path, source)).stdout == "2\nTrue\n"


def test_fabrics_paths_work_after_a_plain_import(tmp_path):
    source = """
        import torch

        import lite

        assert lite.strategies.fsdp.FSDPStrategy is lite.strategies.FSDPStrategy
        assert lite.accelerators.CPUAccelerator.is_available() and not hasattr(lite, "LightningModule")
        model = torch.nn.Linear(1, 1)
        _, optimizer = lite.Fabric("cpu").setup(model, torch.optim.SGD(model.parameters()))
        assert isinstance(optimizer, lite.utilities.types.Optimizable)
        assert isinstance(torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), lite.utilities.types.LRScheduler)
    """
    run_python(write_script(tmp_path, source))


def test_a_torch_collective_exchanges_within_its_group():
    def run(fabric):
        rank = fabric.global_rank
        world = TorchCollective().setup(backend="gloo")
        pair = TorchCollective().create_group(ranks=[1, 2])
        found = {
            "place": (pair.rank, world.rank, world.world_size),
            "largest": world.all_reduce(torch.tensor(rank), "max").item(),
            "names": world.all_gather_object([None] * 3, str(rank)),
            "dealt": world.scatter_object_list([None], ["a", "b", "c"] if rank == 0 else None),
            "gathered": world.gather_object(rank, [None] * 3 if rank == 2 else None, dst=2),
        }
        if rank:
            found["sum"] = pair.all_reduce(torch.tensor(rank)).item()
            found["sent"] = pair.broadcast(torch.tensor(rank), src=2).item(), pair.broadcast_object_list([rank], src=1)
        pair.barrier()
        pair.teardown()
        return found

    first, second, third = on_ranks(run, devices=3)
    common = {"largest": 2, "names": ["0", "1", "2"]}
    in_pair = common | {"sum": 3, "sent": (2, [1])}
    assert first == common | {"place": (-1, 0, 3), "dealt": ["a"], "gathered": None}
    assert second == in_pair | {"place": (0, 1, 3), "dealt": ["b"], "gathered": None}
    assert third == in_pair | {"place": (1, 2, 3), "dealt": ["c"], "gathered": [0, 1, 2]}
