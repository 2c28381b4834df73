"""Real text with its natural lengths, from the standard library of the Python that runs this."""

import ast
import random
import sysconfig
from pathlib import Path

MAX_LENGTH = 512


def _documented_nodes():
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text(encoding="utf-8")
        lines = source.splitlines()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)) and ast.get_docstring(node):
                yield node, lines


def docstrings():
    """The planner's constants were chosen on these."""
    return [ast.get_docstring(node) for node, _ in _documented_nodes()]


def reference():
    """The paragraphs of the language reference. Nothing was tuned on them."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return list(dict.fromkeys(filter(None, paragraphs)))


def instructions():
    """Pairs of a request to document a function, and its docstring."""
    pairs = []
    for node, lines in _documented_nodes():
        if isinstance(node, ast.FunctionDef):
            docstring = node.body[0]
            code = lines[node.lineno - 1 : docstring.lineno - 1] + lines[docstring.end_lineno : node.end_lineno]
            pairs.append(("Document this function: " + " ".join(" ".join(code).split()), ast.get_docstring(node)))
    return pairs


def drawn(texts, count, tokenizer, vocabulary=None):
    """Tokenized samples in a shuffled order. A prompt has no labels. Ids are folded into a smaller `vocabulary`."""
    samples = []
    for text in random.Random(0).sample(texts, count):
        prompt, answer = text if isinstance(text, tuple) else ("", text)
        prompt_ids = tokenizer.encode(prompt, truncation=True, max_length=MAX_LENGTH // 2) if prompt else []
        answer_ids = tokenizer.encode(answer + "\n", truncation=True, max_length=MAX_LENGTH - len(prompt_ids))
        ids = [token % (vocabulary or len(tokenizer)) for token in prompt_ids + answer_ids]
        samples.append({"input_ids": ids, "labels": [-100] * len(prompt_ids) + ids[len(prompt_ids) :]})
    return samples


def of_equal_length(samples, count, length=64):
    """The same text, cut into samples that differ by at most three tokens."""
    ids = [token for sample in samples for token in sample["input_ids"]]
    rows = [ids[number * length : (number + 1) * length - number % 4] for number in range(count)]
    return [{"input_ids": row, "labels": row} for row in rows]
