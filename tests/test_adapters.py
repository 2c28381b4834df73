"""The engines' private names: all of them exist, and only the adapters use them."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re

import pytest

from tests.support import ROOT

SOURCES = sorted([*(ROOT / "lite").rglob("*.py"), *(ROOT / "strategies").rglob("*.py")])
ADAPTERS = [
    path
    for path in SOURCES
    if path.name == "adapter.py"
    or (path.parent.name == "adapters" and path.stem != "__init__")
    or (path.parent.name == "integrations" and "PRIVATE_NAMES" in path.read_text())
]
#: The standard library documents these.
DOCUMENTED = {"_asdict", "_exit", "_fields", "_make", "_replace", "_getframe", "_current_frames"}
GLOBAL_HOOK = re.compile(r"register_(optimizer_step|module)_\w+_hook")


def module_name(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
    return name if name.startswith("lite.") else f"lite.{name}"


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) and not name.startswith("_lite") and name not in DOCUMENTED


@functools.cache
def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


@functools.cache
def own_names():
    """The private names that Lite defines itself, outside the adapters."""
    names = set()
    for node in (node for path in SOURCES if path not in ADAPTERS for node in nodes(path)):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
            names.add(node.attr)
    # One of Lite's classes may use a name that torch's modules and optimizers have too.
    return names - {"_parameters", "_buffers", "_modules", "_version", "_base", "_values", "_iterator", "_metadata"}


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def foreign_names(path):
    for node in nodes(path):
        if isinstance(node, ast.Attribute) and not is_self(node.value):
            names = [node.attr]
        elif isinstance(node, ast.ImportFrom) and not (node.level or node.module.startswith("lite")):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            names = [str(getattr(node.args[1], "value", ""))]
        else:
            continue
        yield from (name for name in names if is_private(name) and name not in own_names())
        yield from (name for name in names if GLOBAL_HOOK.fullmatch(name))


def exists(entry):
    path, attribute = (entry, None) if isinstance(entry, str) else entry
    try:
        found = pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return False
    if attribute is None or hasattr(found, attribute):
        return True
    owners = [base for base in found.__mro__ if base.__module__ != "builtins"] if inspect.isclass(found) else [found]
    unmangled = re.sub(r"^_[A-Z]\w*?(?=__)", "", attribute)
    return any(re.search(rf"\b{unmangled}\b", inspect.getsource(owner)) for owner in owners)


@pytest.mark.parametrize("path", ADAPTERS, ids=module_name)
def test_every_private_name_exists(path):
    entries = importlib.import_module(module_name(path)).PRIVATE_NAMES
    if path.stem in ("lightning", "mlflow", "wandb"):
        pytest.importorskip(path.stem, reason="`make clients-test` installs it, and runs this test")
    assert [entry for entry in entries if not exists(entry)] == []


@pytest.mark.parametrize("path", ADAPTERS, ids=module_name)
def test_an_adapter_lists_what_it_uses(path):
    listed = set(re.findall(r"\w+", repr(importlib.import_module(module_name(path)).PRIVATE_NAMES)))
    defined = {node.name for node in nodes(path) if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    defined |= {node.attr for node in nodes(path) if isinstance(node, ast.Attribute) and is_self(node.value)}
    assert {name for name in foreign_names(path) if is_private(name)} - listed - defined == set()


def test_only_the_adapters_use_private_names_and_global_hooks():
    found = {module_name(path): sorted(set(foreign_names(path))) for path in SOURCES if path not in ADAPTERS}
    assert {name: uses for name, uses in found.items() if uses} == {}


def test_the_check_can_fail():
    assert not exists("torch.nn.Module._no_such_method")
    assert not exists(("torch.nn.Module", "_no_such_table"))
    assert exists(("torch.nn.Module", "_parameters"))


def test_the_listing_shows_the_architecture():
    loose = [path.name for path in (ROOT / "lite").glob("*.py") if not path.name.startswith("__")]
    assert len(loose) <= 8
    assert sorted(path.name for path in (ROOT / "strategies").glob("*.py")) == ["__init__.py", "dp.py", "single.py"]
