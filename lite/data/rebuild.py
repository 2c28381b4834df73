"""Building a loader again with another sampler. Subclasses go through their constructor, which may depend on it."""

import functools
import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import DataLoader, RandomSampler

from lite.errors import MisconfigurationException

_ARGUMENTS = "_lite_arguments"
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BATCHING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")


@contextmanager
def capturing_arguments() -> Iterator[None]:
    """Make DataLoader subclasses, also those defined in the meantime, remember their constructor's arguments."""
    if "__init_subclass__" in vars(DataLoader):  # another job is capturing already
        yield
        return
    with ExitStack() as undo:

        def patch(cls: Any) -> None:
            constructor = vars(cls).get("__init__")
            if constructor is None:
                return

            @functools.wraps(constructor)
            def remembering(self: Any, /, *args: Any, **kwargs: Any) -> None:
                vars(self).setdefault(_ARGUMENTS, (args, kwargs))  # the outermost call comes first
                constructor(self, *args, **kwargs)

            cls.__init__ = remembering
            undo.callback(setattr, cls, "__init__", constructor)

        def on_subclass(cls: Any, /, **kwargs: Any) -> None:
            super(DataLoader, cls).__init_subclass__(**kwargs)
            patch(cls)

        for subclass in get_all_subclasses(DataLoader):
            patch(subclass)
        DataLoader.__init_subclass__ = classmethod(on_subclass)  # type: ignore[assignment, method-assign]
        undo.callback(delattr, DataLoader, "__init_subclass__")
        yield


def check_rebuildable(loader: DataLoader[Any]) -> None:
    missing = _unrecoverable(loader, required=True)
    if missing:
        raise _refusal(
            loader,
            f"The missing attributes are {missing}. Store each constructor argument in an attribute of the same name, "
            "or create the loader inside `run()` or after `launch()`, where Lite records the arguments",
        )


def rebuild(loader: DataLoader[Any], slot: str, sampler: object) -> DataLoader[Any]:
    """A loader like this one, with `sampler` as its "sampler" or "batch_sampler"."""
    parameters = _parameters(type(loader))
    if slot not in parameters:
        raise _refusal(loader, f"Its constructor takes no `{slot}`. Add `**kwargs` and pass them on to DataLoader")
    if _ARGUMENTS in vars(loader):
        args, kwargs = list(vars(loader)[_ARGUMENTS][0]), dict(vars(loader)[_ARGUMENTS][1])
    else:
        if defaulted := _unrecoverable(loader, required=False):
            warnings.warn(
                f"`{type(loader).__name__}` has no attributes for its arguments {defaulted}, so it is rebuilt with "
                "their defaults. Store them as attributes, or create the loader inside `run()`.",
                stacklevel=5,
            )
        skipped = _BATCHING if slot == "batch_sampler" else ("batch_sampler",)
        kwargs = {name: getattr(loader, name) for name in parameters if name not in skipped and hasattr(loader, name)}
        args = []
    own = list(inspect.signature(type(loader).__init__).parameters.values())[1:]
    names = [parameter.name for parameter in own if parameter.kind is _NAMED[0]][: len(args)]
    for value in args[len(names) :]:  # these go through *args, so only their values tell what they are
        shuffles = value is True and "shuffle" not in names and isinstance(loader.sampler, RandomSampler)
        names.append(slot if value is getattr(loader, slot) else "shuffle" if shuffles else "")
    for name, value in {slot: sampler, "shuffle": False}.items():
        if name in names:
            args[names.index(name)] = value
        elif name in parameters and (name == slot or name in kwargs or parameters[name].default not in (None, False)):
            kwargs[name] = value
    copy = _construct(loader, args, kwargs, slot)
    if getattr(copy, slot) is not sampler:
        raise _refusal(loader, f"Its constructor ignores `{slot}`. Pass it on to DataLoader")
    for name, value in vars(loader).items():
        vars(copy).setdefault(name, value)
    return copy


def _construct(loader: DataLoader[Any], args: list[Any], kwargs: dict[str, Any], slot: str) -> DataLoader[Any]:
    while True:
        try:
            return type(loader)(*args, **kwargs)
        except (TypeError, ValueError) as error:
            # An argument that the constructor fixes itself must not also arrive through its **kwargs.
            doubled = re.search(r"multiple values for (?:keyword )?argument '(\w+)'", str(error))
            if doubled is None or doubled[1] == slot or doubled[1] not in kwargs:
                raise _refusal(loader, f"Its constructor raised: {error}. Let it accept a `{slot}`") from error
            del kwargs[doubled[1]]


def _parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The constructor's named parameters, followed by those that its **kwargs lead to."""
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" in vars(base):
            own = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
            found = found | {p.name: p for p in own if p.kind in _NAMED and p.name not in found}
            if not any(p.kind is p.VAR_KEYWORD for p in own):
                break
    return found


def _unrecoverable(loader: DataLoader[Any], required: bool) -> list[str]:
    if _ARGUMENTS in vars(loader):
        return []
    return sorted(
        name
        for name, parameter in _parameters(type(loader)).items()
        if (parameter.default is parameter.empty) == required and name != "shuffle" and not hasattr(loader, name)
    )


def _refusal(loader: DataLoader[Any], reason: str) -> MisconfigurationException:
    return MisconfigurationException(
        f"Trying to inject custom `Sampler` into the `{type(loader).__name__}` instance, which has to be rebuilt to "
        f"run on several processes. {reason}, or pass `replace_sampler=False` and split the data yourself."
    )
