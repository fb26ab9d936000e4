"""The layout of a run folder. Training writes it, and every command can take one as its MODEL."""

import os
import tomllib
from pathlib import Path
from typing import Any

from latentsmith.errors import LatentsmithError
from latentsmith.files.versions import refuse_newer

FORMAT = 1
RUN_MARKER = ".latentsmith-run"  # Held as a lock while training. It also keeps a run's own files out of datasets.
RUN_CONTENTS = (
    *("config.toml", "lora.safetensors", "model", "metrics.jsonl", "events.jsonl"),
    *("manifest.parquet", "report.html", "previews", "checkpoints", "logs", "image-losses.json"),
)
PREVIEW_NAME = r"step-(\d{6}|[1-9]\d{6,})-(0|[1-9]\d*)\.png"  # Its step, and its prompt's number.
SILENT_SECONDS = 180  # With no lock to ask, a run whose report has not been rewritten for so long is taken for dead.
STATE = "state.safetensors"  # In a checkpoint.


class RunFolder:
    """The paths of a training run's files."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, path / RUN_MARKER
        self.stop = path / ".latentsmith-stop"  # Any program may make it, to have the run save and end.
        self.config, self.lora, self.model, self.metrics, self.events, *rest = (path / name for name in RUN_CONTENTS)
        self.manifest, self.report, self.previews, self.checkpoints, self.logs, self.image_losses = rest

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}"

    def read_config(self) -> dict[str, Any] | None:
        """The settings that a run recorded, or None if this folder holds no run."""
        try:
            config = tomllib.loads(self.config.read_text(encoding="utf-8-sig"))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            raise LatentsmithError(f"Cannot read {self.config}: {error}.") from error
        if "format" not in config or not ("model" in config or os.path.exists(self.lock)):
            return None
        refuse_newer(f"The run {self.path}", config.pop("format"), FORMAT)
        return config if "model" in config else None
