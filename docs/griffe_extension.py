"""Teaches the API reference two things about Lite's source, which it reads without importing it."""

import itertools

import griffe

griffe.stdlib_decorators["lite.fabric.members.yielding_property"] = {"property"}


class AttributeComments(griffe.Extension):
    """The `#:` comment above an attribute is its docstring, as in Sphinx."""

    def on_attribute_instance(self, *, attr, agent, **_):
        lines_above = reversed(agent.code.splitlines()[: attr.lineno - 1])
        comment = list(itertools.takewhile(lambda line: line.startswith("#:"), map(str.strip, lines_above)))
        if comment:
            text = " ".join(line.removeprefix("#: ") for line in reversed(comment))
            attr.docstring = griffe.Docstring(text, parent=attr)
