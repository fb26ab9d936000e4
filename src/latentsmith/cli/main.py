"""The `latentsmith` program: its commands, and how their mistakes become exit codes."""

import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from urllib.parse import urlencode

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError
from pydantic import ValidationError

from latentsmith import __version__
from latentsmith.cli import cache, caption, doctor, export, sample, sharing, store, train, ui
from latentsmith.cli.flags import Json, show
from latentsmith.cli.mistakes import CommandLine
from latentsmith.compute.process import tune_process
from latentsmith.errors import LatentsmithError
from latentsmith.events.jobs import note
from latentsmith.settings import complaint

USER_MISTAKE, INTERRUPTED = 2, 130


def demo(*, out: str = "latentsmith-demo", no_serve: bool = False, json: Json = False) -> None:
    """Teach the small built-in model a new subject, export it to WebGPU and serve it, printing each command.

    Args:
        out: The folder to work in.
        no_serve: End without serving the export. Otherwise it is served until Ctrl-C.
    """
    from latentsmith.demo.dataset import SHOWN
    from latentsmith.demo.tour import tour

    with redirect_stdout(sys.stderr if json else sys.stdout):
        summary = tour(out, run)
    results = f"\nBefore and after: {summary['picture']}\nThe run's report: {summary['report']}\n\n"
    serve = f"latentsmith serve {shlex.quote(summary['site'])}"

    def announce(url: str) -> None:
        page = f"{url}?{urlencode({'prompt': SHOWN[0].caption})}"
        show({**summary, "url": url}, f"{results}$ {serve}\nOpen {page} in a browser. Ctrl-C stops.", json)

    if no_serve:
        show(summary, f"{results}To use it in a browser: {serve}", json)
    else:
        export.serve_until_stopped(summary["site"], None, announce)


def build_app() -> App:
    app = App(
        name="latentsmith",
        help="Take a diffusion model from a folder of images to the device it runs on.",
        version=__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    jobs: list[Callable[..., None]] = [
        ui.ui,
        caption.caption,
        train.check,
        cache.cache,
        cache.embed,
        train.train,
        sample.sample,
        export.export,
        sharing.inspect,
        sharing.publish,
        export.compile,
        export.verify,
        export.serve,
        demo,
        doctor.doctor,
    ]
    for place, command in enumerate(jobs):
        app.command(command, sort_key=place)
    upkeep = App(name="store", help="Look after the cache of latents and text embeddings.")
    upkeep.command(store.status)
    upkeep.command(store.verify)
    upkeep.command(store.gc)
    upkeep.command(cache.dump)
    app.command(upkeep)
    return app


def run(arguments: Sequence[str]) -> int:
    app = build_app()
    try:
        return int(app(list(arguments), exit_on_error=False, print_error=False) or 0)
    except CycloptsError as error:
        line = CommandLine(app, arguments)
        if mistake := line.unknown_options() or (isinstance(error, UnusedCliTokensError) and line.spare_words()):
            note(f"Error: {mistake} See --help.")
        elif isinstance(error.__cause__, ValidationError) and error.argument:
            fault = error.__cause__.errors()[0]
            note(f"Error: {error.argument.name} {fault['input']}: {complaint(fault)}. See --help.")
        else:
            note(f"Error: {error} See --help.")
    except LatentsmithError as error:
        line = CommandLine(app, arguments)
        note(f"Error: {error}{line.swallowed_word(str(error))}")
    except OSError as error:  # Such as a library's, on a full temporary folder.
        if error.errno is None:
            raise
        note(f"Error: {error.strerror}{f': {error.filename}' if error.filename else ''}.")
    except KeyboardInterrupt:
        return INTERRUPTED
    return USER_MISTAKE


def main() -> None:
    tune_process()
    # Redirected on Windows, it is in a code page that lacks most characters. Standard error always escapes them.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))
