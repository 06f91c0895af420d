"""Low-precision LLM kernels in Python."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

import torch

from ..models.load import is_out_of_memory
from . import bench, doctor, generate, quantize

# Each has `configure(parser)`, `run(args) -> int` and a one-line docstring, which is its help.
COMMANDS = (generate, quantize, bench, doctor)

# What a shell reports for a command that these signals ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="narrowgauge", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in COMMANDS:
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(run=command.run)
        command.configure(subparser)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            status: int = args.run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
        return PIPE_CLOSED
    except (ValueError, OSError, ImportError) as error:
        return _fail(str(error))
    except torch.OutOfMemoryError:
        return _fail("the GPU is out of memory; free some, or ask for less (a smaller model, int4, --device cpu)")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail("this machine is out of memory; free some, or use a smaller model")


def _say(message: str) -> None:
    print("narrowgauge:", *message.split(), file=sys.stderr)


def _fail(message: str) -> int:
    _say(message)
    return 1
