"""`lite run`'s side of torch's elastic agent. The agent starts the ranks; this decides when they stop, and why."""

import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from lite.adapters import elastic
from lite.adapters.elastic import AgentPlan, Decision, Worker
from lite.adapters.interpreter import handling_signals
from lite.errors import CollectiveError
from lite.runtime.launch.failures import Failure, after_stop_signal
from lite.runtime.launch.supervisor import Supervisor
from lite.runtime.processes import STOP_SIGNALS

#: For the step and the save before a new round. The machine that wants to join waits 15 minutes.
_SAVE_SECONDS = 600


def run_under_agent(plan: AgentPlan, listener: socket.socket | None) -> tuple[Failure | None, bool]:
    """Run this machine's ranks to their end. Return the failure, if any, and whether a stop signal had come."""
    monitor = _Monitor(plan)
    try:
        elastic.run_agent(plan, listener, monitor)
    except elastic.AgentsLostTouch as error:
        text = (
            f"Lite: the machines cannot meet at {plan.address}:{plan.port} ({error}). Too few have come, or the job "
            "has ended on another machine, whose own output gives the cause."
        )
        if monitor.failure is not None:
            text = f"{monitor.failure.text}\n{text}"
        return Failure(0, text, 1, CollectiveError(text)), False
    finally:
        monitor.close()
    return monitor.failure, monitor.stop_signal != 0


class _Monitor:
    """Gives each attempt's ranks a supervisor, and turns what that sees into the agent's next step."""

    def __init__(self, plan: AgentPlan) -> None:
        self._plan = plan
        #: How the last attempt ended, unless it succeeded.
        self.failure: Failure | None = None
        #: The first stop signal that this process has received, or 0.
        self.stop_signal = 0
        self._supervisor: Supervisor | None = None
        self._attempt = ExitStack()

    def started(self, workers: Sequence[Worker], num_nodes: int) -> None:
        self._attempt.close()
        if self._plan.is_elastic:
            self._announce_round(num_nodes)
        self.failure = None
        self._supervisor = Supervisor()
        for worker in workers:
            self._supervisor.add(worker.rank, worker.process, worker.error_file)
        self._attempt.callback(self._supervisor.close)
        self._attempt.enter_context(handling_signals(STOP_SIGNALS, self._on_stop_signal))

    def decide(self) -> Decision:
        supervisor = self._supervisor
        assert supervisor is not None
        if self.stop_signal:
            supervisor.watch()  # no new round may begin while the ranks save
        if supervisor.any_failed():
            supervisor.let_others_end()
            failure = supervisor.find_cause()
            supervisor.terminate()
            return self._after(failure)
        if not supervisor.all_ended():
            return Decision.KEEP_WATCHING
        if self.stop_signal:
            return self._after(self._stopped(supervisor))
        return Decision.GO_BY_EXIT_CODES

    def before_stopping_ranks(self) -> None:
        supervisor = self._supervisor
        if supervisor is None or supervisor.all_ended():
            return
        supervisor.terminate(_SAVE_SECONDS)  # a machine wants to join, and the ranks save first
        if self.stop_signal:  # it has come meanwhile
            raise SystemExit(after_stop_signal(self._stopped(supervisor), self.stop_signal).exit_code)

    def leaves_job_to_others(self) -> bool:
        return self.failure is not None

    def close(self) -> None:
        self._attempt.close()

    def _stopped(self, supervisor: Supervisor) -> Failure:
        """How the ranks ended after a stop signal. A script with a handler of its own may exit with 0."""
        if supervisor.any_failed():
            return supervisor.find_cause()
        exit_code = 128 + self.stop_signal
        return Failure(min(supervisor.exit_codes()), "", exit_code, SystemExit(exit_code))

    def _after(self, failure: Failure) -> Decision:
        if self.stop_signal:
            self.failure = after_stop_signal(failure, self.stop_signal)
            return Decision.END
        self.failure = failure
        if failure.is_orderly_stop and self._plan.max_nodes > 1:  # another machine has been told to stop
            return Decision.RESTART if self._plan.is_elastic else Decision.END
        return Decision.GO_BY_EXIT_CODES

    def _on_stop_signal(self, number: int) -> None:
        assert self._supervisor is not None
        waits_for_next_round = self._supervisor.all_ended() and not self.stop_signal
        if waits_for_next_round:
            raise SystemExit(128 + number)
        self.stop_signal = self.stop_signal or number
        self._supervisor.forward(number)

    def _announce_round(self, num_nodes: int) -> None:
        if self.failure is not None and not self.failure.is_orderly_stop:
            self.failure.print_last()
        print(f"Lite: the job runs on {num_nodes} machine(s).", file=sys.stderr, flush=True)
