"""Runs techniques under strategies, and reads and writes their tables in docs/features.md.

python -m tests.conformance.table -k sam -c fsdp -v    # some cells, with each error in full
python -m tests.conformance.table --write              # all cells, and record them
"""

import argparse
import functools
import gc
import re
import traceback

import torch

from lite import CollectiveError, LightningLite, MisconfigurationException, strategies
from tests.conformance.plain import Plain
from tests.conformance.techniques import SECTIONS, TECHNIQUES
from tests.support import ROOT, SELECTED_PARAMETERS, Cases, through_shared_memory

PAGE = ROOT / "docs/features.md"
EQUAL = "yes"
REFUSED = "refused"
TOLERANCE = 1e-5
#: Lite's own errors that are no refusal: they end a job that has gone wrong, and cannot name the technique.
CRASH_OR_HANG = "lost the connection|which is the `timeout`|in different calls|drifted apart"
#: With this ending, an error about the order of collectives has named the parameters, and is a refusal after all.
WAY_OUT = "use `strategy='ddp_find_unused_parameters_true'`."


def stage_3_with_large_weights():
    """The matrices are above the threshold and the biases below it, as in a real model."""
    return strategies.DeepSpeedStrategy(stage=3, param_persistence_threshold=10)


#: What runs: the strategy, and the heading of the column that records it.
COLUMNS = {
    "single_device": ("single_device", "One device"),
    "ddp": ("ddp", "`ddp`"),
    "ddp_in_shared_memory": ("ddp", "`ddp`"),
    "ddp_sharded": ("ddp_sharded", "`ddp_sharded`"),
    "ddp_sharded_in_shared_memory": ("ddp_sharded", "`ddp_sharded`"),
    "fsdp": ("fsdp", "`fsdp`"),
    "fsdp_in_shared_memory": ("fsdp", "`fsdp`"),
    "deepspeed_stage_1": ("deepspeed_stage_1", "DeepSpeed 1"),
    "deepspeed_stage_2": ("deepspeed_stage_2", "DeepSpeed 2"),
    "deepspeed_stage_3": (stage_3_with_large_weights, "DeepSpeed 3"),
}
HEADINGS = list(dict.fromkeys(heading for _, heading in COLUMNS.values()))

_cases = Cases(TECHNIQUES)


@functools.cache
def reference(name):
    return TECHNIQUES[name](Plain())


def run(name, column):
    """Each rank's result."""
    strategy, _ = COLUMNS[column]
    if column == "single_device":
        return [LightningLite(accelerator="cpu").launch(lambda lite: TECHNIQUES[name](lite))]
    with through_shared_memory(column.endswith("_in_shared_memory")):
        return _cases.results(name, strategy, label=column, timeout=60)


def outcome(name, column):
    """`EQUAL` or `REFUSED`, with Lite's error. Any other outcome raises."""
    expected = reference(name)
    try:
        results = run(name, column)
    except (MisconfigurationException, CollectiveError) as error:
        if re.search(CRASH_OR_HANG, str(error)) and not str(error).endswith(WAY_OUT):
            raise
        return REFUSED, error
    for result in results:
        torch.testing.assert_close(result, expected, atol=TOLERANCE, rtol=0)
    return EQUAL, None


def row_label(name):
    return TECHNIQUES[name].__doc__


@functools.cache
def recorded():
    """The page's cells, by row label and column heading."""
    cells = {}
    for table in re.findall(r"(?m)^\| Technique \|.*\n.*\n((?:\|.*\n)*)", PAGE.read_text()):
        for line in table.splitlines():
            label, *values = (cell.strip() for cell in line.strip("|").split("|"))
            cells[label] = dict(zip(HEADINGS, values, strict=True))
    return cells


def write(cells):
    """Replace the table under each section's heading."""
    text = PAGE.read_text()
    for title, module in SECTIONS.items():
        lines = ["| " + " | ".join(["Technique", *HEADINGS]) + " |", "|---" * (len(HEADINGS) + 1) + "|"]
        for name, technique in TECHNIQUES.items():
            if technique.__module__ == module.__name__:
                values = [cells[row_label(name)][heading] for heading in HEADINGS]
                lines.append("| " + " | ".join([row_label(name), *values]) + " |")
        old = re.search(rf"(?ms)^### {re.escape(title)}\n.*?^(\| Technique \|.*?\n)(?!\|)", text)
        text = text[: old.start(1)] + "\n".join(lines) + "\n" + text[old.end(1) :]
    PAGE.write_text(text)


def report(name, column, verbose):
    """Print a cell, and return its outcome, or None if that is not one of the two that are allowed."""
    try:
        found, error = outcome(name, column)
    except Exception as failure:
        found, error = None, failure
    summary = "" if error is None else f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    print(f"{found or 'WRONG':8} {column:18} {name:42} {summary}", flush=True)
    if verbose and error is not None:
        traceback.print_exception(error)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", help="a regular expression for the techniques' names")
    parser.add_argument("-c", default="", help="a regular expression for the columns' names")
    parser.add_argument("-v", action="store_true", help="print tracebacks")
    parser.add_argument("--write", action="store_true", help="record the outcomes in the docs")
    arguments = parser.parse_args()
    names = [name for name in TECHNIQUES if re.search(arguments.k, name)]
    columns = [column for column in COLUMNS if re.search(arguments.c, column)]
    SELECTED_PARAMETERS.update(names)
    for name in names:
        reference(name)  # this imports what the ranks need, once for all forks
    cells = {row_label(name): dict.fromkeys(HEADINGS, EQUAL) for name in TECHNIQUES} | recorded()
    for column in columns:
        gc.freeze()
        _, heading = COLUMNS[column]
        for name in names:
            # A wrong cell keeps its entry, so that its test goes on failing.
            row = cells[row_label(name)]
            row[heading] = report(name, column, arguments.v) or row[heading]
    if arguments.write:
        write(cells)


if __name__ == "__main__":
    main()
