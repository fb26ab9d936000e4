"""metrics.jsonl: a line for each step, and one for each validation."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from latentsmith.errors import explain_os_errors
from latentsmith.runtime.files import write_atomically


class Metrics:
    def __init__(self, path: Path, resumed_step: int | None) -> None:
        """Forget what a killed job logged after its last checkpoint, since those steps are taken again."""
        self._path = path
        self.rows: list[dict[str, Any]] = []
        if resumed_step is not None and path.exists():
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):  # The last line may be cut short.
                    if (row := json.loads(line))["step"] <= resumed_step:
                        self.rows.append(row)
        write_atomically(path, "".join(json.dumps(row) + "\n" for row in self.rows))

    def log(self, step: int, **values: float | None) -> None:
        self.rows.append({"step": step, **values})
        with explain_os_errors(f"write {self._path}"), self._path.open("a") as stream:
            stream.write(json.dumps(self.rows[-1]) + "\n")

    def series(self, name: str) -> list[tuple[int, float]]:
        return [(row["step"], row[name]) for row in self.rows if row.get(name) is not None]
