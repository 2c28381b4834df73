"""Recognising a library's objects without importing it."""


def has_class(value: object, module: str | tuple[str, ...], name: str | None = None) -> bool:
    """`isinstance` for a class of this name, or of any name, from a module whose name begins with `module`."""
    return any(name in (None, kind.__name__) and kind.__module__.startswith(module) for kind in type(value).__mro__)
