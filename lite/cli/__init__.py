"""The `lite` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import lite
from lite.cli.doctor import doctor
from lite.cli.export import export
from lite.cli.run import run
from lite.errors import MisconfigurationException


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lite", description=lite.__doc__)
    parser.add_argument("--version", action="version", version=f"lite {lite.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")

    about = "Start a script on torchrun's engine. The flags fill in what its constructor leaves unset."
    starter = commands.add_parser("run", help=about, description=about, allow_abbrev=False)
    starter.set_defaults(command=run)
    starter.add_argument("--devices", help="processes per machine: a count, indices such as 0,1, or auto")
    starter.add_argument("--strategy", help="such as ddp, fsdp or deepspeed_stage_3")
    starter.add_argument("--precision", help="such as 32, bf16 or 16-mixed")
    starter.add_argument("--accelerator", help="cpu, cuda, gpu, mps, tpu or auto")
    starter.add_argument("--num-nodes", type=int, default=1, help="the number of machines")
    starter.add_argument("--node-rank", type=int, help="this machine's number, from 0")
    starter.add_argument("--main-address", help="node 0's address")
    starter.add_argument("--main-port", type=int, help="a free port on node 0 (default: any, or 29500 for several)")
    starter.add_argument("--max-restarts", type=int, default=0, help="how often to start again after a failure")
    starter.add_argument("script", help="the Python script")
    starter.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script").required = False

    about = "Show versions, devices and usable strategies, and try a collective on two processes."
    commands.add_parser("doctor", help=about, description=about).set_defaults(command=doctor)

    about = "Write the weights in a checkpoint of either form to a file of their own."
    exporter = commands.add_parser("export", help=about, description=about)
    exporter.set_defaults(command=export)
    exporter.add_argument("checkpoint", help="a checkpoint file or folder")
    exporter.add_argument("out", help="safetensors if it ends in .safetensors, else a plain torch file")
    exporter.add_argument("--key", help="which of the checkpoint's models, if it has several")
    exporter.add_argument("--trust", action="store_true", help="allow pickled objects, and so run the file's code")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    options = vars(_parser().parse_args(argv))
    if "arguments" in options and argv[-1 - len(options["arguments"])] == "--":  # the script's, which argparse took
        options["arguments"].insert(0, "--")
    try:
        return int(options.pop("command")(**options))
    except (MisconfigurationException, OSError) as error:
        print(f"lite: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
