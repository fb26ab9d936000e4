"""The error that a user's mistake raises."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class LatentsmithError(Exception):
    """Something that the user can mend. The message says what was wrong, where, and what to try."""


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
    """Report a full disk, a read-only folder and the like as "Cannot <action>: <cause>"."""
    try:
        yield
    except OSError as error:
        raise LatentsmithError(f"Cannot {action}: {error.strerror or error}.") from error
