"""Kill a training job at random moments. `make crash-test` does it 1,000 times."""

import collections
import itertools
import os
import random
import signal
import threading

import torch.distributed.checkpoint  # noqa: F401  (imported once here, and not again in each job)
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel

from lite import CollectiveError
from lite.checkpoint.storage import Location
from lite.strategies import MeshStrategy
from tests.checkpoint.test_autosave import train
from tests.support import assert_close, forked

KILLS = int(os.environ.get("LITE_TEST_KILLS", "8"))
IS_LONG = KILLS > 8
STRATEGIES = ["fsdp", "ddp", "deepspeed_stage_2", "deepspeed_stage_3", "ddp_sharded", "mesh"] if IS_LONG else ["fsdp"]
#: Each is (sharded, blocking).
SAVES = [(True, False), (False, True), (True, True), (False, False)] if IS_LONG else [(True, False), (False, True)]
OPTIONS = {"every": 1, "keep": 2, "epochs": 4 if IS_LONG else 2}  # a save after each step


def job(strategy):
    if strategy == "mesh":
        plan = {"0.head": ColwiseParallel(output_layouts=Replicate())}
        return forked(MeshStrategy(shard=2, tensor=2, tensor_plan=plan), devices=4)
    return forked(strategy)


def killer(rank, steps, share, write_seconds):
    """Dies some way into a step or, with `write_seconds`, into a write, which is too short to be hit by chance."""
    seen = itertools.count(1)
    draft = Location.temporary

    def die_within(seconds):
        threading.Timer(share * seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()

    def at_step(lite, step):
        if next(seen) == steps and lite.global_rank == (0 if write_seconds else rank % lite.world_size):
            if write_seconds:
                Location.temporary = lambda where: die_within(write_seconds) or draft(where)
            else:
                die_within(0.03)

    return at_step


def test_killed_at_random_it_ends_bit_identical(tmp_path):
    chance = random.Random(0)
    kills = collections.Counter()
    in_a_write = 0
    straight = {}
    for number in itertools.count():
        lap, position = divmod(number, len(STRATEGIES))
        strategy = STRATEGIES[position]
        sharded, blocking = SAVES[(lap + position) % len(SAVES)]
        if strategy not in straight:
            straight[strategy] = job(strategy).launch(train, tmp_path / strategy, epochs=OPTIONS["epochs"])
        folder = tmp_path / str(number)
        weights = None
        while weights is None:
            steps = chance.randint(1, 4) if kills.total() < KILLS else 0
            write_seconds = 0.02 if sharded else 0.003
            plan = killer(chance.randrange(4), steps, chance.random(), write_seconds if kills.total() % 3 == 0 else 0)
            try:
                weights = job(strategy).launch(
                    train, folder, at_step=plan, sharded=sharded, blocking=blocking, **OPTIONS
                )
            except CollectiveError as error:
                assert "SIGKILL" in str(error)
                kills[strategy] += 1
                in_a_write += any(folder.glob(".*.lite-draft"))
        assert_close(weights, straight[strategy])
        print(f"{kills.total()} kills {dict(kills)}, {in_a_write} in a write; all {number + 1} jobs bit-identical")
        if kills.total() >= KILLS:
            break
