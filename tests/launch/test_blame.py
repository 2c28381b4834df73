"""Which of several failures stands for the job's."""

import os
import signal

import pytest

from lite import CollectiveError
from lite.collectives.status import peer_ended_error
from lite.runtime.launch.failures import blame, read_report, report_path, write_report
from tests.support import forked, wait_until


def wrapped(error):
    outer = RuntimeError("the engine gave up")
    outer.__cause__ = error
    return outer


OWN = ValueError("own")
PEER_LEFT = peer_ended_error("any words")
FROM_GLOO = RuntimeError("Connection closed by peer [127.0.0.1]:1")


@pytest.mark.parametrize(
    ("errors", "exit_codes", "rank", "exit_code", "ending"),
    [
        ({1: OWN, 0: PEER_LEFT}, {0: 1, 1: 1}, 1, 1, "ValueError: own"),
        ({1: OWN}, {0: 3}, 1, 1, "ValueError: own"),
        ({1: OWN}, {1: -signal.SIGTERM}, 1, 1, "ValueError: own"),
        ({0: OWN}, {0: 1, 1: -signal.SIGSEGV}, 1, 139, "SIGSEGV"),
        ({}, {0: -35}, 0, 163, "signal 35: a real-time signal"),
        ({1: SystemExit(3), 0: PEER_LEFT}, {0: 1}, 1, 3, "exited with code 3."),
        ({}, {0: 0, 1: 7}, 1, 7, "exited with code 7."),
        ({0: PEER_LEFT}, {0: 1, 1: 7}, 1, 7, "exited with code 7."),
        ({0: wrapped(PEER_LEFT)}, {0: 1, 1: 7}, 1, 7, "exited with code 7."),
        ({0: FROM_GLOO}, {0: 1, 1: 7}, 1, 7, "exited with code 7."),
        ({0: PEER_LEFT}, {0: 1, 1: 0}, 0, 1, "any words"),
        ({0: CollectiveError("finished, lost the connection")}, {0: 1, 1: 7}, 0, 1, "lost the connection"),
    ],
)
def test_the_cause_comes_before_what_followed_from_it(errors, exit_codes, rank, exit_code, ending, tmp_path):
    for failing_rank, error in errors.items():
        write_report(report_path(tmp_path, failing_rank), error)
    failure = blame([read_report(rank, report_path(tmp_path, rank)) for rank in errors], exit_codes)
    assert (failure.rank, failure.exit_code) == (rank, exit_code) and failure.text.endswith(ending)


def test_the_words_in_a_users_error_do_not_shift_the_blame():
    def run(lite):
        if lite.global_rank == 1:
            raise ValueError("the download never finished")
        wait_until(report_path(lite._lite_runner.launcher._report_path.parent, 1).exists)
        os._exit(7)

    with pytest.raises(ValueError, match="never finished"):
        forked().launch(run)
