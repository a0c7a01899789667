"""How the process starts and ends: errors, interrupts and exit statuses."""

import atexit
import codecs
import io
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from gradscope.base.errors import GradscopeError

FAULT, INTERRUPTED = 2, 130
_ASCII = {"×": "x", "…": "~", "█": "#", "▏": "|", "─": "-"}


class CommandGroup(click.Group):
    _interrupted = False

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except (Exception, KeyboardInterrupt) as error:
            # Libraries turn Ctrl-C into errors of their own, above all while they are imported.
            interrupted = self._interrupted or isinstance(error, KeyboardInterrupt)
            _report(error, "Interrupted." if interrupted else f"Error: {_explain(error)}")
            ctx.exit(INTERRUPTED if interrupted else FAULT)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as the whole process, unless a caller gives the arguments."""
        if args or "args" in kwargs:
            return self.main(*args, **kwargs)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupt)
        codecs.register_error("gradscope", _respell)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="gradscope")
        try:
            self.main(**kwargs)
        except SystemExit as end:
            if not isinstance(end.code, int):
                raise
            # Python's own teardown spends most of a second on TensorFlow's objects.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            atexit._run_exitfuncs()
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with suppress(OSError):
                    stream.flush()
            os._exit(end.code)

    def _interrupt(self, *signal_and_frame: object) -> None:
        self._interrupted = True
        raise KeyboardInterrupt


@contextmanager
def printing() -> Iterator[None]:
    """Write to stdout. A reader that leaves early, such as `head`, is no error."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        pass
    except OSError as error:
        raise GradscopeError(f"cannot write to standard output: {error.strerror}.") from error


def _explain(error: BaseException) -> str:
    if isinstance(error, GradscopeError):
        return error.message
    if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
        return "out of memory.\nTry a smaller --batch-size, or fewer weights or layers."
    lines = [line.strip()[:200] for line in str(error).splitlines() if line.strip()]
    detail = "\n".join(lines if len(lines) <= 4 else [*lines[:2], "...", *lines[-2:]])
    return (
        f"unexpected {type(error).__name__}: {detail}\n"
        "This may be a bug in gradscope. Set GRADSCOPE_DEBUG=1 to see where it happened."
    )


def _report(error: BaseException, message: str) -> None:
    from gradscope.base.text import safe_lines

    if os.environ.get("GRADSCOPE_DEBUG") == "1":
        message = "".join(traceback.format_exception(error)) + message
    with suppress(OSError):
        click.echo(safe_lines("\n".join([message, *getattr(error, "__notes__", [])])), err=True)


def _respell(error: UnicodeError) -> tuple[str, int]:
    """Stand-ins for what the terminal's encoding lacks."""
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_ASCII.get(sign) or ascii(sign)[1:-1] for sign in lacking), error.end
