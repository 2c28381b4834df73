"""Unchanged mixtures of experts on the expert axis, alone and with the others, on uneven data, against one process."""

import functools

import pytest

from tests.conformance.expert_models import gpt_oss, mixtral, qwen_moe, train_plainly, trained
from tests.conformance.mesh_models import slow_but
from tests.support import Cases, assert_close

MODELS = {"mixtral": mixtral, "qwen_moe": qwen_moe, "gpt_oss": gpt_oss}
MESHES = {
    "mesh:expert=2": 2,
    "mesh:expert=4": 4,
    "mesh:shard=4,expert=2": 4,
    "mesh:replicate=2,expert=2": 4,
    "mesh:tensor=2": 2,
    "mesh:tensor=2,expert=2": 4,
    "mesh:pipeline=2,expert=2": 4,
}

cases = Cases({name: functools.partial(trained, build) for name, build in MODELS.items()})


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mesh", slow_but(MESHES, "mesh:expert=2"))
def test_spread_experts_train_as_one_process_does(mesh, name):
    for result in cases.results(name, mesh, MESHES[mesh]):
        assert_close(result, train_plainly(MODELS[name]), 1e-5)
