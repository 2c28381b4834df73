"""Lite's exceptions, and the helpers that make their messages say what to do."""

import difflib
import importlib
from collections.abc import Iterable
from enum import Enum
from types import ModuleType


class MisconfigurationException(Exception):
    """The script asks for something that cannot work. The message gives the fix."""


# Scripts written for Fabric catch Python's own types. Where Fabric raises one, Lite raises its counterpart here.


class MisconfigurationValueError(MisconfigurationException, ValueError):
    """An argument has a value that cannot work."""


class MisconfigurationTypeError(MisconfigurationException, TypeError):
    """An argument is the wrong kind of thing."""


class MisconfigurationKeyError(MisconfigurationException, KeyError):
    """A key that the script asks for does not exist."""

    __str__ = Exception.__str__  # KeyError's would quote the message


class MisconfigurationRuntimeError(MisconfigurationException, RuntimeError):
    """A call cannot work at this point, or on this machine."""


class CollectiveError(RuntimeError):
    """The ranks disagree, or one of them is gone. The message says where each one is."""


def choice_name(value: object) -> str:
    """A choice as the user gave it, in the spelling of Lite's tables. An enum's member stands for its value."""
    if isinstance(value, Enum):
        value = value.value
    return str(value).strip().lower()


def invalid_choice(argument: str, value: object, choices: Iterable[str], like: str = "") -> MisconfigurationException:
    names = sorted(choices)
    nearest = difflib.get_close_matches(like or choice_name(value), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return MisconfigurationValueError(
        f"`{argument}={value!r}` is not a valid choice.{hint} Choose one of: {', '.join(names)}."
    )


def check_count(argument: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise MisconfigurationValueError(f"`{argument}={value!r}` must be a whole number of at least {least}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in (module, module.partition(".")[0]):
            raise
        raise MisconfigurationException(
            f"`{error.name}` is not installed. It comes with the extra `lite-torch[{extra}]`: "
            f"run `pip install '.[{extra}]'` in Lite's checkout."
        ) from None


def is_success(error: BaseException | None) -> bool:
    """Whether code that ended with this exception, or with none, ended well."""
    return error is None or (isinstance(error, SystemExit) and not error.code)
