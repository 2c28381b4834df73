"""MkDocs hooks for the pages made from other files: README, changelog, examples, command-line help and messages."""

import ast
import contextlib
import html
import io
import itertools
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

import lite.cli

ROOT = Path(__file__).parent.parent
#: Where a file outside docs/ is found on the site.
MOVED = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
#: A string with fewer words is a name, or a piece of a message that nobody would search for.
FEWEST_WORDS = 3
#: The calls that show their first argument to the user, however short it is.
SHOWING = re.compile(r"(Error|Exception|\bprint|\bsay|\bsay_once)$")
#: Besides docstrings, strings in these places are no messages.
NO_MESSAGES = ("annotation", "returns")
HEADING_WORDS = 10
#: The search matches the start of any word in a heading, so pages with many headings would bury the others.
SEARCH_WEIGHTS = {"messages.md": 0.6, "api.md": 0.3, "changelog.md": 0.3}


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


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri in SEARCH_WEIGHTS:
        page.meta["search"] = {"boost": SEARCH_WEIGHTS[page.file.src_uri]}
    if page.file.src_uri == "cli.md":
        markdown += "".join(map(help_section, re.findall(r"^\| `lite (\w+)", markdown, re.MULTILINE)))
    return with_site_links(markdown)


def help_section(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        lite.cli.main([command, "--help"])
    return f"\n## lite {command}\n\n```text\n{text.getvalue()}```\n"


def with_site_links(markdown):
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
    numbers = itertools.count()
    for path in sorted([*(ROOT / "lite").rglob("*.py"), *(ROOT / "strategies").rglob("*.py")]):
        tree = ast.parse(path.read_text())
        texts = dict.fromkeys(messages_in(tree, string_constants(tree)))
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


def string_constants(tree):
    """A module's named strings. Messages often share their advice through one."""
    assignments = [node for node in tree.body if isinstance(node, ast.Assign)]
    return {ast.unparse(node.targets[0]): text for node in assignments if (text := text_of(node.value, {}))}


def messages_in(node, constants):
    """The strings in a syntax tree that a user may be shown."""
    if is_no_message(node):
        return
    if (text := text_of(node, constants)) is not None:
        if count_words(text) >= FEWEST_WORDS:
            yield text
        if isinstance(node, ast.JoinedStr):  # as in f"... {'this' if so else 'that'}"
            for part in node.values:
                if isinstance(part, ast.FormattedValue):
                    yield from messages_in(part, constants)
        return
    if isinstance(node, ast.Call) and node.args and SHOWING.search(ast.unparse(node.func)):
        shown = text_of(node.args[0], constants)
        if shown and count_words(shown) > 1:
            yield shown
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in NO_MESSAGES:
                yield from messages_in(child, constants)


def is_no_message(node):
    """Docstrings, regular expressions, the command line's help, and texts that Lite looks for in others' errors."""
    if isinstance(node, ast.Call):
        return re.search(r"^re\.|\.(add_argument|filterwarnings|startswith)$", ast.unparse(node.func)) is not None
    return isinstance(node, ast.Compare) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def text_of(node, constants):
    """A string's text, with an ellipsis for each value that is only known at run time. None for any other node."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return node.value
    if not isinstance(node, ast.JoinedStr):
        return None
    return "".join(
        part.value if isinstance(part, ast.Constant) else constants.get(ast.unparse(part.value), "…")
        for part in node.values
    )


def count_words(text):
    return sum(any(map(str.isalpha, word)) for word in text.split())


def as_html(text):
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(" ".join(text.split()), quote=False))
