"""The `ui` command."""

import sys
import threading
import webbrowser
from typing import Any

from latentsmith.cli.flags import Json, flags
from latentsmith.ui.settings import UiSettings


@flags(UiSettings)
def ui(folder: str = ".", /, *, json: Json = False, **given: Any) -> None:
    """Caption, train, compare and export in your browser, until Ctrl-C. Jobs that it started go on."""
    from json import dumps

    from latentsmith.ui.server import serve

    settings = UiSettings.given(folder=folder, **given)

    def announce(links: list[str]) -> None:
        words = f"Open {' or '.join(links)}\nWhoever has that link can use this folder. Ctrl-C stops, and jobs go on."
        print(dumps({"url": links[0], "urls": links}) if json else words)  # `show` would take the token out.
        sys.stdout.flush()
        if not settings.no_open:
            threading.Thread(target=webbrowser.open, args=links[:1], daemon=True).start()  # It may wait for a page.

    serve(settings, announce)
