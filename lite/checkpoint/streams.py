"""The global random generators after a resume, also on ranks that the saving job did not have."""

from collections.abc import Sequence
from typing import Any

import torch

from lite.checkpoint.checks import state_checksum
from lite.data.generators import for_another_rank
from lite.runtime.job import Job
from lite.seed import (
    TORCH_GENERATORS,
    changed_generators,
    random_state,
    seed_generators,
    set_random_state,
    shard_of_seed,
    torch_seed,
)


def restore_generators(saved: Sequence[dict[str, Any]], job: Job) -> dict[str, Any] | None:
    """A new rank gets streams of its own. What all ranks drew alike, such as which layer to skip, it draws alike too.

    Args:
        saved: Each saving rank's generators, as `TrainingGenerators.state_dict` gives them.
        job: The one that resumes.

    Returns:
        What this rank's entry says about training, if it does.
    """
    rank = job.loop_channel.rank
    if rank >= len(saved):
        rank = job.mesh.same_data_ranks[0]  # ranks that work on the same samples must draw the same numbers
    if rank < len(saved):
        set_random_state(saved[rank], job.device)
        return saved[rank].get("training")
    training = saved[0].get("training")
    saved = [{name: state for name, state in own.items() if name != "training"} for own in saved]
    separate = _separate_generators(saved)
    seed = state_checksum((rank, saved[0]))
    seed_generators(seed)
    if job.device.type in ("cuda", "mps"):
        torch.get_device_module(job.device).manual_seed(seed)
    fresh = random_state(job.device)
    set_random_state(saved[0] | {name: fresh[name] for name in separate if name in fresh}, job.device)
    return None if training is None else for_another_rank(training, separate)


def _separate_generators(saved: Sequence[dict[str, Any]]) -> list[str]:
    """The names of those of which each rank has a stream of its own."""
    if len(saved) > 1:
        differing = {name for state in saved for name in changed_generators(saved[0], state)}
        # Where only Lite had set torch's apart, it does so again in the next pass.
        is_by_shard = any(shard_of_seed(torch_seed(state)) is not None for state in saved)
        return sorted(differing.difference(TORCH_GENERATORS) if is_by_shard else differing)
    # One rank's state cannot tell. A script that gives all ranks one seed has given this rank the saved one.
    return [] if torch_seed(saved[0]) == torch.initial_seed() else list(saved[0])
