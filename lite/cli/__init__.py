"""The `lite` command."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import lite
from lite.check.command import check
from lite.cli.doctor import doctor
from lite.cli.export import export
from lite.cli.inspect import inspect
from lite.cli.plan import plan, token_count
from lite.cli.run import run
from lite.errors import MisconfigurationException
from lite.runtime.processes import exit_now

#: What `add_subparsers` returns.
_Commands = Any


class _Parser(argparse.ArgumentParser):
    """Answers a mistake with one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lite", description=lite.__doc__)
    parser.add_argument("--version", action="version", version=f"lite {lite.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    _add_run(commands)
    _add_check(commands)
    _add_plan(commands)
    _add_doctor(commands)
    _add_export(commands)
    _add_inspect(commands)
    return parser


def _add_command(commands: _Commands, command: Callable[..., int], about: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        command.__name__, help=about, description=about, allow_abbrev=False
    )
    parser.set_defaults(command=command)
    return parser


def _add_run(commands: _Commands) -> None:
    about = "Start a script on torchrun's engine. The flags fill in what its constructor leaves unset."
    parser = _add_command(commands, run, about)
    parser.add_argument("--devices", help="processes per machine: a count, indices such as 0,1, or auto")
    parser.add_argument("--strategy", help="such as ddp, fsdp or deepspeed_stage_3")
    parser.add_argument("--precision", help="such as 32, bf16 or 16-mixed")
    parser.add_argument("--accelerator", help="cpu, cuda, gpu, mps, tpu or auto")
    parser.add_argument("--num-nodes", help="the number of machines, or a range such as 2:4 for an elastic job")
    parser.add_argument("--node-rank", type=int, help="this machine's number, from 0")
    parser.add_argument("--main-address", help="node 0's address")
    parser.add_argument("--main-port", type=int, help="a free port on node 0 (default: any, or 29500 for several)")
    parser.add_argument(
        "--max-restarts", type=int, help="how often to restart after a failure (default: 0; elastic: 10)"
    )
    parser.add_argument("--profile", action="store_true", help="end with a table of where time and memory went")
    _add_script(parser)


def _add_check(commands: _Commands) -> None:
    about = "Run a script for a few steps on several processes and on one, and report the first difference."
    parser = _add_command(commands, check, about)
    parser.add_argument("--devices", type=int, help="the process count (default: 2, or the fewest the strategy takes)")
    parser.add_argument(
        "--strategy", dest="strategies", metavar="NAME", action="append", help="may be repeated (default: the script's)"
    )
    parser.add_argument("--steps", type=int, default=10, help="how many optimizer steps to compare (default: 10)")
    parser.add_argument("--accelerator", help="cpu or cuda (default: cuda if there is a GPU for each process)")
    parser.add_argument("--precision", help="such as 32 or bf16 (default: the script's)")
    parser.add_argument(
        "--accept", metavar="NAME", action="append", default=[], help="a difference that is meant; may be repeated"
    )
    _add_script(parser)


def _add_plan(commands: _Commands) -> None:
    about = "Show which meshes fit a model, without a GPU or its weights. Exits with 1 if none does."
    parser = _add_command(commands, plan, about)
    parser.add_argument("model", help="a hub name, a folder with a config.json, or file.py:function")
    parser.add_argument("--devices", type=int, required=True, help="the number of GPUs on all machines together")
    parser.add_argument("--memory", required=True, help="of one GPU, such as 80GiB")
    parser.add_argument("--tokens", type=token_count, help="the length of a sample, such as 8192 or 8k")
    parser.add_argument("--batch-size", type=int, help="the samples of a micro-batch (default: 1)")
    parser.add_argument("--samples", type=int, help="of a step, over all ranks (default: a micro-batch per device)")
    parser.add_argument("--precision", default="bf16-mixed", help="such as 32 or bf16-true (default: bf16-mixed)")
    parser.add_argument("--optimizer", default="adamw", help="adamw (the default), adamw-fused, sgd or sgd-momentum")
    parser.add_argument("--devices-per-machine", type=int, help="default: 8, or all if they are fewer")
    parser.add_argument("--strategy", dest="strategies", action="append", help="plan only this mesh; may be repeated")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON, with sizes in bytes")


def _add_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", help="the Python script")
    rest = parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    rest.required = False  # or the message for a missing script would ask for these too


def _add_doctor(commands: _Commands) -> None:
    about = "Show versions, devices and usable strategies, and try a collective. Under a launcher, check the job."
    parser = _add_command(commands, doctor, about)
    parser.add_argument("folder", nargs="?", help="under a launcher: check that all ranks share this folder")


def _add_export(commands: _Commands) -> None:
    about = "Write the weights in a checkpoint of either form to a file or folder of their own."
    parser = _add_command(commands, export, about)
    parser.add_argument("checkpoint", help="a checkpoint file or folder")
    parser.add_argument("out", help="a .safetensors file, a torch file such as .pt, or a folder for from_pretrained")
    parser.add_argument("--key", help="which of the checkpoint's models, if it has several")
    parser.add_argument("--trust", action="store_true", help="allow pickled objects, and so run the file's code")


def _add_inspect(commands: _Commands) -> None:
    about = "Show what a checkpoint holds and verify it, without running its code. Exits with 1 if it is damaged."
    parser = _add_command(commands, inspect, about)
    parser.add_argument("path", help="a checkpoint file or folder, or an autosave folder")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code.

    Args:
        argv: What follows `lite` on the command line. By default, this process's arguments.
    """
    argv = sys.argv[1:] if argv is None else argv
    options = vars(_parser().parse_args(argv))
    command = options.pop("command")
    if "arguments" in options:
        before_arguments = argv[-1 - len(options["arguments"])]
        if before_arguments == "--":  # it is the script's, but argparse took it
            options["arguments"].insert(0, "--")
    try:
        return int(command(**options))
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        exit_now(128 + signal.SIGPIPE)
    except (MisconfigurationException, OSError) as error:
        one_line = " ".join(str(error).split())
        print(f"lite: {one_line}", file=sys.stderr)
        return 2
