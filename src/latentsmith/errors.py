"""The error that a user's mistake raises."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

REMOTE_LIBRARIES = ("botocore", "aiobotocore", "aiohttp", "gcsfs", "google", "azure")  # Theirs are not OSErrors.


class LatentsmithError(Exception):
    """Something that the user can mend. The message says what was wrong, where, and what to try."""


class UnfinishedError(LatentsmithError):
    """A job did all that it could, but not all that was asked. `summary` says what it did."""

    def __init__(self, message: str, summary: Any = None) -> None:
        super().__init__(message)
        self.summary = summary


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    matches = get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def some(names: Iterable[str], limit: int = 5) -> str:
    """List the first few names, and count the rest."""
    listed = list(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


@contextmanager
def explain_os_errors(action: str) -> Iterator[None]:
    """Report a full disk, a read-only folder, a lost connection and the like as "Cannot <action>: <cause>"."""
    try:
        yield
    except OSError as error:
        raise LatentsmithError(f"Cannot {action}: {error.strerror or error}.") from error
    except Exception as error:
        library = type(error).__module__.partition(".")[0]
        if library == "sqlite3" and type(error).__name__ == "OperationalError":
            raise LatentsmithError(f"Cannot {action}: {error}, in the temporary folder. TMPDIR chooses it.") from error
        if library in REMOTE_LIBRARIES:
            raise LatentsmithError(f"Cannot {action}: {error}. Check the connection and the credentials.") from error
        raise
