"""The mesh answers who shares data and weights, and which group serves an axis."""

import dataclasses
import pickle

import pytest
import torch.distributed as dist

from lite import LightningLite
from lite.runtime.mesh import Axis, Mesh, replicate_axis, shard_axis
from lite.strategies import Strategy
from tests.support import on_ranks

AXES = (replicate_axis(2), shard_axis(3), Axis("tensor", 2, splits_data=False, splits_weights=True))


def test_who_shares_data_and_weights():
    mesh = Mesh(AXES, rank=9)
    assert (mesh.index("replicate"), mesh.index("shard"), mesh.index("tensor")) == (1, 1, 1)
    assert (mesh.data_index, mesh.data_count, mesh.same_data_ranks) == (4, 6, [8, 9])
    assert mesh.same_weights_ranks == [3, 9]
    assert mesh.ranks_along("shard") == [7, 9, 11]
    assert (mesh.size("pipeline"), mesh.index("pipeline"), mesh.ranks_along("pipeline")) == (1, 0, [9])
    assert pickle.loads(pickle.dumps(mesh)) == mesh


def test_the_mesh_and_the_job_are_immutable():
    job = LightningLite("cpu").strategy.job
    for record, name in ((job, "timeout"), (job.mesh, "rank")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(record, name, 1)


class Pairs(Strategy):
    def data_shard(self, cluster):
        return cluster.global_rank // 2, cluster.world_size // 2


def test_a_strategy_that_names_only_its_share_of_the_data_gets_a_mesh_with_groups():
    def run(lite):
        mesh = lite.strategy.job.mesh
        group = mesh.group(*mesh.same_data_axes)
        assert group is mesh.group(*mesh.same_data_axes) and mesh.group("replicate", "same_data") is dist.group.WORLD
        assert mesh.device_mesh("cpu", "replicate", "same_data").mesh.tolist() == [[0, 1], [2, 3]]
        return mesh.data_index, lite.all_gather(lite.global_rank, group).tolist()

    assert on_ranks(run, strategy=Pairs(), devices=4) == [(0, [0, 1])] * 2 + [(1, [2, 3])] * 2


def test_groups_are_made_after_the_script_has_made_one_of_some_ranks():
    def run(lite):
        dist.new_group([0])
        return lite.all_gather(lite.global_rank, lite.strategy.job.mesh.group("same_data")).tolist()

    assert on_ranks(run, strategy=Pairs(), devices=4) == [[0, 1]] * 2 + [[2, 3]] * 2
