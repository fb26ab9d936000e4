"""Keeping a second job away from what one is writing."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from latentsmith.errors import LatentsmithError, explain_os_errors

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # As from Lustre without `flock`, or NFS without its daemon.
GLANCE_SECONDS = 0.03  # Far longer than `is_locked` holds a lock for.


@contextmanager
def locked(path: Path, busy: str, seconds: float = 0) -> Iterator[bool]:
    """Hold a lock on that file, or after `seconds` raise `busy`. Yields False on a disk that has no locks.

    The system lets go however the process ends. The file is made if need be, and stays: its being there is never the
    lock, since a kill would leave that held.
    """
    lock = _lock(path, seconds)
    with ExitStack() as held:
        with explain_os_errors(f"write to {path.parent}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(lock)
            except Timeout as error:
                raise LatentsmithError(busy) from error
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise
                path.touch()
        yield lock.is_locked


def is_locked(path: Path) -> bool | None:
    """Whether a job holds it. None if that cannot be told, as on a disk that has no locks or is read-only."""
    try:
        with _lock(path, GLANCE_SECONDS) if path.exists() else ExitStack():
            return False
    except Timeout:
        return True
    except OSError:
        return None


def _lock(path: Path, seconds: float) -> BaseFileLock:
    return FileLock(path, timeout=seconds, fallback_to_soft=False, preserve_lock_file=True)
