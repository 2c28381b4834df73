"""What the sharding engines must all do alike."""

import copy
import pickle

import pytest
import torch
from torch import nn

from lite import CollectiveError, MisconfigurationException
from lite.strategies import FSDPStrategy
from tests.conformance.scenarios import Net, prepare
from tests.strategies import sharding_cases as cases
from tests.support import assert_close, on_ranks

both = pytest.mark.parametrize("strategy", ["fsdp", "ddp_sharded"])


@both
def test_running_statistics_follow_rank_zero_as_under_ddp(strategy):
    assert_close(on_ranks(cases.running_statistics, strategy=strategy), on_ranks(cases.running_statistics), 1e-6)


@both
def test_a_save_between_backward_passes_resumes_exactly(strategy, tmp_path):
    for results in on_ranks(cases.resumed_between_backwards, tmp_path / "c", strategy=strategy, devices=3):
        for straight, resumed in results:
            assert_close(resumed, straight)


def test_ranks_that_use_different_parameters_get_an_error():
    with pytest.raises(CollectiveError, match=r"(?s)left.*right.*ddp_find_unused_parameters_true"):
        on_ranks(cases.different_branches, strategy="ddp_sharded")


@pytest.mark.parametrize("strategy", ["fsdp", "ddp_sharded", "deepspeed_stage_2"])
def test_a_copy_of_the_optimizer_is_refused_since_it_would_lack_state(strategy):
    def run(lite):
        _, optimizer = prepare(lite)
        for duplicate in (copy.deepcopy, pickle.dumps):
            with pytest.raises(MisconfigurationException, match=r"a copy would lack it.*lite\.save"):
                duplicate(optimizer)

    on_ranks(run, strategy=strategy)


gathering = pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_stage_3"])


class Alternatives(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x, chosen):
        return self.layers[chosen](x)


@gathering
def test_ranks_that_evaluate_different_layers_get_an_error(strategy):
    @torch.no_grad()
    def run(lite):
        lite.setup(Alternatives())(torch.ones(4), lite.global_rank)

    with pytest.raises(CollectiveError, match=r"(?s)different (calls|layers).*layers\.0.*layers\.1"):
        on_ranks(run, strategy=strategy)


@gathering
def test_evaluating_on_one_rank_alone_is_named(strategy):
    @torch.no_grad()
    def run(lite):
        model = lite.setup(Alternatives())
        if lite.is_global_zero:
            model(torch.ones(4), 0)
        lite.barrier()

    with pytest.raises(CollectiveError, match=r"(?s)rank 0: .*forward.*rank 1: barrier"):
        on_ranks(run, strategy=strategy)


@gathering
def test_an_embedding_that_renormalizes_is_refused(strategy):
    with pytest.raises(MisconfigurationException, match="max_norm"):
        on_ranks(lambda lite: lite.setup(nn.Embedding(4, 4, max_norm=1)), strategy=strategy)


def test_units_that_stay_gathered_may_run_more_often_on_one_rank():
    class Repeating(Net):
        @torch.no_grad()
        def repeat(self, times):
            return [self(torch.ones(5)) for _ in range(times)][-1]

    def run(lite):
        return prepare(lite, model=Repeating)[0].repeat(1 + lite.global_rank)

    assert_close(*on_ranks(run, strategy=FSDPStrategy(sharding_strategy="SHARD_GRAD_OP")))
