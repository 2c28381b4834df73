"""Each engine under Lite and used directly, with the same settings. Lite only starts the processes of a direct side.

Both builders run on every rank of a `LightningLite(strategy=name)`, and return a `Side`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

NAMES = ("ddp", "ddp_sharded", "fsdp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3")


class Side(NamedTuple):
    #: One training step on `(x, y)`.
    step: Callable
    #: The full weights, on the CPU. Every rank calls it.
    weights: Callable


def under_lite(lite, name, model, make_optimizer, loss=F.mse_loss):
    """`make_optimizer` takes parameters or parameter groups."""
    model, optimizer = lite.setup(model, make_optimizer(model.parameters()))
    return Side(step_function(model, optimizer, loss, lite.backward), lambda: lite.full_state_dict(model))


def direct(lite, name, model, make_optimizer, loss=F.mse_loss):
    """The ranks must have built the same weights."""
    build = {"ddp": _ddp, "ddp_sharded": _fairscale, "fsdp": _fsdp}.get(name, _deepspeed)
    return build(lite, model.to(lite.device), make_optimizer, loss)


def step_function(model, optimizer, loss, backward=torch.Tensor.backward):
    def step(x, y):
        backward(loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()

    return step


def _copied(state):
    return {name: value.to("cpu", copy=True) for name, value in state.items()}


def _ddp(lite, model, make_optimizer, loss):
    engine = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return Side(step_function(engine, make_optimizer(model.parameters()), loss), lambda: _copied(model.state_dict()))


def _fairscale(lite, model, make_optimizer, loss):
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(list(model.parameters()), optim=make_optimizer, group=dist.group.WORLD)
    engine = ShardedDataParallel(model, optimizer, reduce_buffer_size=0)
    return Side(step_function(engine, optimizer, loss), lambda: _copied(model.state_dict()))


def _fsdp(lite, model, make_optimizer, loss):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    from lite.strategies.mesh.wrapping import repeated_blocks

    def weights():
        state = model.state_dict()
        return _copied({name: it.full_tensor() if isinstance(it, DTensor) else it for name, it in state.items()})

    group = dist.new_group()  # with torch's defaults, which Lite's own group does not have
    mesh = DeviceMesh.from_group(group, lite.device.type, mesh_dim_names=("shard",))
    for unit in (*repeated_blocks(model), model):
        fully_shard(unit, mesh=mesh)
    return Side(step_function(model, make_optimizer(model.parameters()), loss), weights)


def _deepspeed(lite, model, make_optimizer, loss):
    from lite.strategies.deepspeed.runtime import starting

    def step(x, y):
        engine.backward(loss(engine(x), y))
        engine.step()

    def weights():
        with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=lite.strategy.stage == 3):
            return _copied(model.state_dict())

    config = lite.strategy.engine_config(model)
    with starting(lite.strategy.job) as deepspeed:  # picks the device, and spares the start a compiler
        engine = deepspeed.initialize(model=model, optimizer=make_optimizer(model.parameters()), config=config)[0]
    return Side(step, weights)
