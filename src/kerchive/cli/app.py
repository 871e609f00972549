"""The commands, and how each way of ending becomes an exit code."""

import contextlib
import gc
import importlib
import io
import os
import sys
import warnings
from typing import NoReturn

import click

from kerchive.cli import output
from kerchive.cli.output import Exit
from kerchive.errors import KerchiveError, UsageError
from kerchive.version import __version__

_HELP = """Look into, check, compare and convert Keras models, and manage runs of checkpoints.

Every command takes a path or a URL. All but convert need no ML framework, and run nothing from the
file.

\b
Examples:
  kerchive inspect model.h5
  kerchive convert old.h5 model.keras
  kerchive ls s3://bucket/run

\b
Exit codes:
  0    done, and nothing is wrong
  1    a check failed: damage, differences, or values that are not finite
  2    wrong usage
  3    could not be done, as for a missing file or one that needs consent
  130  interrupted
  141  the reader of the output has gone
"""

_COMMANDS = ["inspect", "verify", "diff", "convert", "ls", "prune"]


class _Commands(click.Group):
    """Imports each command, from the module of its name, only when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"kerchive.cli.{cmd_name}"), cmd_name
        )
        return command


@click.group(cls=_Commands, help=_HELP, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="kerchive %(version)s")
def app() -> None:
    pass


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    output.complain("warning", message)


def _run() -> int:
    try:
        try:
            return int(app(prog_name="kerchive", standalone_mode=False) or Exit.DONE)
        finally:
            sys.stdout.flush()
    except (BrokenPipeError, output.ReaderGone):
        # Or the interpreter would fail again as it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.CLOSED_PIPE
    except (KeyboardInterrupt, click.Abort):
        return Exit.INTERRUPTED
    except click.ClickException as error:
        error.show()
        return Exit.USAGE
    except KerchiveError as error:
        output.complain("error", error)
        return Exit.USAGE if isinstance(error, UsageError) else Exit.FAILED
    except Exception as error:
        if os.environ.get("KERCHIVE_TRACEBACK"):
            raise
        hint = "Set KERCHIVE_TRACEBACK=1 to see where."
        output.complain("error", f"{type(error).__name__}: {error}\n{hint}")
        return Exit.FAILED


def main() -> NoReturn:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            with contextlib.suppress(OSError):
                stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = _warn
    # Importing makes much that stays, and collecting it would be a fifth of a short command.
    gc.set_threshold(200_000)
    code = _run()
    gc.freeze()
    sys.exit(code)
