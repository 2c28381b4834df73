"""MkDocs hooks for the pages that are made from other files: the README, the changelog, the examples, the messages."""

import ast
import html
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
#: Where a file outside docs/ is found on the site.
MOVED = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
#: A string with fewer words is a name or a fragment.
FEWEST_WORDS = 3


def on_files(files, config):
    def add(path, content, inclusion=InclusionLevel.INCLUDED):
        files.append(File.generated(config, path, content=content, inclusion=inclusion))

    for source, page in MOVED.items():
        add(page, (ROOT / source).read_text().replace("](docs/", "]("))
    add("LICENSE", (ROOT / "LICENSE").read_text())
    add("messages.md", messages_page())
    for example in sorted((ROOT / "examples").glob("*.py")):
        page = f"# {example.name}\n\n```python\n{example.read_text()}```\n"
        add(f"examples/{example.stem}.md", page, InclusionLevel.NOT_IN_NAV)
    for notebook in (ROOT / "examples").glob("*.ipynb"):
        add(f"examples/{notebook.name}", notebook.read_text())


def on_page_markdown(markdown, **_):
    """In the repository, links lead out of docs/."""
    markdown = re.sub(r"\]\(\.\./(?=examples/|README|CHANGELOG|LICENSE)", "](", markdown)
    markdown = re.sub(r"\]\((examples/\w+)\.py", r"](\1.md", markdown)
    for source, page in MOVED.items():
        markdown = markdown.replace(f"]({source}", f"]({page}")
    return markdown


def messages_page():
    lines = [
        "# Errors and notes",
        "The text of every error and note, by the file that has it. Search for a message's first words. An ellipsis "
        "stands for what differs from run to run. [Debug a hang](hangs.md) explains those about ranks that disagree.",
    ]
    for path in sorted([*(ROOT / "lite").rglob("*.py"), *(ROOT / "strategies").rglob("*.py")]):
        texts = dict.fromkeys(text for text in texts_in(ast.parse(path.read_text())) if is_sentence(text))
        if texts:
            items = "".join(f"<li>{as_html(text)}</li>" for text in texts)
            lines += [f"## `{path.relative_to(ROOT)}`", f"<ul>{items}</ul>"]
    return "\n\n".join(lines)


def texts_in(node):
    """The strings in a syntax tree, without docstrings."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    else:
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def is_sentence(text):
    return sum(any(map(str.isalpha, word)) for word in text.split()) >= FEWEST_WORDS


def as_html(text):
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(" ".join(text.split()), quote=False))
