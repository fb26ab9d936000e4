"""The settings of `inspect` and `publish`."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from latentsmith.settings import Location, Settings

HUB_NAME = r"\w(?:[\w.-]{0,94}\w)?"


def is_hub_id(text: str) -> bool:
    return bool(re.fullmatch(f"{HUB_NAME}/{HUB_NAME}", text, re.ASCII)) and not re.search(r"--|\.\.|\.git$", text)


def _hub_id(text: str) -> str:
    if not is_hub_id(text):
        raise ValueError("it should be USER/NAME, of letters, digits, hyphens, dots and underscores")
    return text


HubId = Annotated[str, AfterValidator(_hub_id)]


class InspectSettings(Settings):
    file: Location
    """A LoRA, a model, a run or an export: a file, a folder, RUN@400, a URL or a Hub id."""


class PublishSettings(Settings):
    run: Location
    """A run's folder, or one of its checkpoints, such as RUN@400 or RUN@best. A WebGPU export becomes a Space."""
    to: HubId
    """The repository on the Hugging Face Hub, as USER/NAME. It is made if need be."""
    public: bool = False
    """Let anyone see it. By default it is private, and a repository that is public already is refused."""
    lora: Location | None = None
    """An export of that checkpoint, such as a resized one, to upload in place of the run's own file."""
    no_previews: bool = False
    """Upload no images, and none of their prompts."""
    weights_to: HubId | None = None
    """For a Space, a public model repository to hold its weights. By default USER/NAME-weights, if they exceed 1 GB."""
    base_model: HubId | None = None
    """The base model's Hub id, for the card. By default the run's, if it came from the Hub."""
    license: str | None = Field(default=None, pattern=r"^[a-z0-9][a-z0-9.-]{0,59}$")
    """The Hub's name for the licence, such as apache-2.0 or other."""
    force: bool = False
    """Also replace a card that was edited, and other files of the same names. The Hub keeps their history."""
    dry_run: bool = False
    """Only show the files and the card. Nothing is sent, and no token is needed."""
