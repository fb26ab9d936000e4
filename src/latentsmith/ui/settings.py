"""The settings of `ui`."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from latentsmith.settings import Flag, Listed, Location, ModelsDir, Settings, StorePath

USUAL_PORT = 7870


class UiSettings(Settings):
    folder: Location = "."
    """Where its datasets, runs and exports are. It reads and writes nothing outside the folders that it is given."""
    port: int | None = Field(default=None, ge=0, le=65535)
    """By default 7870, or any free one if that is taken."""
    no_open: bool = False
    """Only print the link, and open no browser."""
    allow: Annotated[Sequence[Location], Listed, Flag(list[str])] = ()
    """Another folder that it may use, with datasets, runs or models; may be repeated."""
    models_dir: ModelsDir = None
    store: StorePath = None
    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 lets other machines connect, and they need the token too."""
    allow_host: Annotated[Sequence[str], Listed, Flag(list[str])] = ()
    """A name by which it is reached, such as a rented GPU's proxy; may be repeated."""
    new_token: bool = False
    """Replace this folder's token, so that earlier links stop working."""
