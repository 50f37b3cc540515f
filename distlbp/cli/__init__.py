"""The command line: parse, call, print. Commands import the library only when they run."""

import atexit
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from typing import Annotated

import typer

from distlbp.cli import experiments, gallery, group, steps
from distlbp.cli.console import printable
from distlbp.cli.options import with_flags
from distlbp.errors import DistlbpError, TemporaryError

_STATUS_OF_A_MISTAKE = 2
#: EX_TEMPFAIL of sysexits.h.
_STATUS_WORTH_RETRYING = 75
#: A command has loaded its libraries by then.
_START_UP_SECONDS = 4

app = typer.Typer(
    help="Measure how well face recognition works. To begin, try: distlbp demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(experiments.app)
app.add_typer(steps.app)
app.add_typer(group.app)
app.add_typer(gallery.app, name="gallery")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"distlbp {version('distlbp')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@contextmanager
def _checked_stdout() -> Iterator[None]:
    """Make a failure to write standard output an error of the command.

    Unbuffered, Python drops the rest of a short write. Buffered, it fails only as it exits.
    """
    out = sys.__stdout__
    if out is None or out is not sys.stdout:
        yield
        return
    with (
        open(out.fileno(), "w", 1, out.encoding, out.errors, closefd=False) as by_lines,
        redirect_stdout(by_lines),
    ):
        yield


def _exit_status(error: BaseException) -> int:
    if isinstance(error, TemporaryError):
        return _STATUS_WORTH_RETRYING
    # A reader may put its file's name before the error of an outage.
    return _exit_status(error.__cause__) if error.__cause__ else _STATUS_OF_A_MISTAKE


def _put_off_garbage_collection() -> None:
    """Searching the libraries' objects for garbage, as they load and at exit, takes a second."""
    gc.set_threshold(50_000)
    gc.disable()
    timer = threading.Timer(_START_UP_SECONDS, gc.enable)
    timer.daemon = True
    timer.start()
    atexit.register(gc.freeze)


def main() -> None:
    _put_off_garbage_collection()
    try:
        with _checked_stdout():
            app(prog_name="distlbp")
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        sys.exit(1)
    except (DistlbpError, OSError) as error:
        print(f"Error: {printable(with_flags(str(error)))}", file=sys.stderr)
        sys.exit(_exit_status(error))
