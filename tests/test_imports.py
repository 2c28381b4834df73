"""What the source imports: nothing in a circle, and nothing that reads a script's code."""

import ast
import graphlib
import importlib.util

import pytest

from tests.test_adapters import SOURCES, module_name, nodes

MODULES = {module_name(path).removesuffix(".__init__"): path for path in SOURCES}


def imported_by(module):
    """Imports inside functions and for type checkers count too."""
    package = module_name(MODULES[module]).rpartition(".")[0]
    found = set()
    for node in nodes(MODULES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found |= {f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base for alias in node.names}
    return found - {module}


def test_there_is_no_import_cycle():
    graph = {module: imported_by(module) for module in MODULES}
    graphlib.TopologicalSorter(graph).prepare()
    graph["lite.errors"].add("lite.strategies.ddp")
    with pytest.raises(graphlib.CycleError):  # the check can fail
        graphlib.TopologicalSorter(graph).prepare()


def test_only_lite_check_reads_source_or_bytecode():
    readers = {module for module in MODULES if imported_by(module) & {"ast", "dis", "linecache", "tokenize"}}
    only_to_raise = {"lite.fabric.habits"}
    assert {module for module in readers if not module.startswith("lite.check")} <= only_to_raise
