"""The check that all ranks launch their collectives in the same order, at no cost to a steady step.

A backend pairs the ranks' collectives by their order alone, so ranks in different layers of one size would mix their
weights. A meeting before each collective would be slow. Instead a rank expects the collective that followed the last
one the time before, and calls a meeting only for any other. The ranks have the same history, and so expect the same.
Either all of them launch that one, or some rank waits in a meeting, which ends in an error unless all come to it.
"""

from collections.abc import Callable
from typing import NamedTuple

from lite.errors import CollectiveError


class Topic(NamedTuple):
    """What a collective is about."""

    #: The name under which the user knows the call.
    call: str
    #: What is sent, in the same words on all ranks.
    subject: str
    #: Ends the error if the ranks' topics differ.
    advice: str


class CollectiveOrder:
    """The history of the collectives that strategies have launched among one group of ranks."""

    def __init__(self) -> None:
        self._models = 0
        self._last: Topic | None = None
        #: For each topic, the one that followed it most recently.
        self._successors: dict[Topic | None, Topic] = {}

    def name_model(self) -> str:
        """For the topics of a model that all ranks are setting up. It tells apart models of the same shape."""
        self._models += 1
        return f"model {self._models}"

    def check(self, topic: Topic, meet: Callable[[str], object]) -> None:
        """Add a collective to the history. If it is not the expected one, `meet` under its name first."""
        if self._successors.get(self._last) != topic:
            try:
                meet(f"{topic.call} ({topic.subject})")
            except CollectiveError as error:
                error.args = (f"{error}\n{topic.advice}",)
                raise
            self._successors[self._last] = topic
        self._last = topic
