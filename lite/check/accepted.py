"""The differences that the user has accepted by name, and what can then no longer be compared."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from lite.check.records import Subject

#: These name a difference between whole runs, and not within a step.
STEP_COUNT = "steps"
RESUME = "resume"

#: What a difference goes on to change, in its own step and through the optimizer's state in later ones.
_EFFECTS = {
    Subject.SAMPLES: (Subject.LOSS, Subject.GRADIENTS, Subject.WEIGHTS),
    Subject.START: (Subject.LOSS, Subject.GRADIENTS, Subject.WEIGHTS),
    Subject.SETTINGS: (Subject.WEIGHTS,),
    Subject.LOSS: (Subject.GRADIENTS, Subject.WEIGHTS),
    Subject.GRADIENTS: (Subject.WEIGHTS,),
    Subject.WEIGHTS: (),
}


@dataclass
class Accepted:
    """The names from `--accept`, and what they have let pass in one comparison of two runs."""

    names: tuple[str, ...] = ()
    #: The names that have matched a difference.
    used: list[str] = field(default_factory=list)
    not_compared: set[Subject] = field(default_factory=set)

    def covers(self, subject: Subject, item: str) -> bool:
        """Whether a difference in this tensor or setting passes. Causes must be asked about before their effects."""
        for name in self.names:
            if name in (subject.name.lower(), item) or (item and fnmatchcase(item, name)):
                if name not in self.used:
                    self.used.append(name)
                is_one_gradient = subject is Subject.GRADIENTS and name != "gradients"  # the name covers its update
                self.not_compared.update(() if is_one_gradient else _EFFECTS[subject])
                return True
        return False
