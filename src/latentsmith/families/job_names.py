"""What ai-toolkit's and musubi-tuner's job files call a family."""

from collections.abc import Mapping
from typing import NamedTuple


class JobNames(NamedTuple):
    """One model, or several that those programs treat alike. What a program does not train is left empty."""

    archs: tuple[str, ...] = ()  # ai-toolkit's `model.arch`, up to any colon.
    file: str | None = None  # The denoiser that ai-toolkit seeks in a folder.
    repacks: Mapping[str, str] = {}  # The alias to open for a `name_or_path` that holds only ComfyUI's files.
    matches_target: bool = False  # Its default for `match_target_res`.
    reads_extras: bool = False  # Whether it takes the VAE and the text encoder from `extras_name_or_path`.
    module: str | None = None  # musubi-tuner's `network_module`, without its package.
    versions: tuple[str, ...] = ()  # Its `model_version`, if that module has several. The default has "" too.
    blocks: float = 1  # The `blocks_to_swap` that would be all of them.
    shift: str = ""  # Each `timestep_sampling` that is the model's own schedule, with spaces between.
    takes_guidance: bool = False  # As an input, in place of a negative prompt.
