"""What the sharding engines must all do alike."""

import copy
import pickle

import pytest

from lite import CollectiveError, MisconfigurationException
from tests.conformance.scenarios import prepare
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


@both
def test_ranks_that_use_different_parameters_get_an_error(strategy):
    with pytest.raises(CollectiveError, match=r"(?s)left.*right.*ddp_find_unused_parameters_true"):
        on_ranks(cases.different_branches, strategy=strategy)


@pytest.mark.parametrize("strategy", ["fsdp", "ddp_sharded", "deepspeed_stage_2"])
def test_a_copy_of_the_optimizer_is_refused_since_it_would_lack_state(strategy):
    def run(lite):
        _, optimizer = prepare(lite)
        for duplicate in (copy.deepcopy, pickle.dumps):
            with pytest.raises(MisconfigurationException, match=r"a copy would lack it.*lite\.save"):
                duplicate(optimizer)

    on_ranks(run, strategy=strategy)
