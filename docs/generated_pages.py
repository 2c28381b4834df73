"""MkDocs hooks for the pages that are made from other files: the README, the changelog, the examples, the messages."""

import ast
import html
import itertools
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
#: Where a file outside docs/ is found on the site.
MOVED = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
#: A string with fewer words is a name or a fragment.
FEWEST_WORDS = 3
HEADING_WORDS = 10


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
        "---\nsearch: {boost: 0.6}\n---",  # a search for one word should find that topic's page first
        "# Errors and notes",
        "The text of every error and note, by the file that has it. Search for a message's first words. An ellipsis "
        "stands for what differs from run to run. [Debug a hang](hangs.md) explains those about ranks that disagree.",
    ]
    numbers = itertools.count()
    for path in sorted([*(ROOT / "lite").rglob("*.py"), *(ROOT / "strategies").rglob("*.py")]):
        texts = dict.fromkeys(text for text in texts_in(ast.parse(path.read_text())) if is_sentence(text))
        if texts:
            lines.append(f"## `{path.relative_to(ROOT)}`")
            lines += [as_section(text, next(numbers)) for text in texts]
    return "\n\n".join(lines)


def as_section(text, number):
    """The first words are a heading, because the search ranks any match in a heading above one in the text."""
    words = text.split()
    if len(words) <= HEADING_WORDS:
        return f'<h4 id="message-{number}">{as_html(text)}</h4>'
    heading = " ".join(words[:HEADING_WORDS]).replace("`", "")
    return f'<h4 id="message-{number}">{as_html(heading)} …</h4>\n<p>{as_html(text)}</p>'


def texts_in(node):
    """The strings in a syntax tree, without docstrings and regular expressions."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("re."):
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
