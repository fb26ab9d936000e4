"""Disks that really fill up or are really read-only, even for root. They exist only inside one process."""

import ctypes
import os
import sys
from pathlib import Path

import pytest

from support import forks

NEW_USER, NEW_MOUNTS = 0x10000000, 0x20000  # From <sched.h>.
READ_ONLY, REMOUNT, BIND, RECURSIVE, PRIVATE = 1, 32, 4096, 16384, 1 << 18  # From <sys/mount.h>.
UNSUPPORTED = 77


def with_own_disks(function, *arguments):
    """Call `function`, which holds the test's assertions, in a process that may call the functions below."""
    done = forks.Job(_unshared, function, arguments).finish()
    if done.code == UNSUPPORTED:
        pytest.skip("this machine has no mount namespaces")
    assert done.code == 0, done.err
    return done


def mount(folder, size):
    """Put an empty disk of `size` bytes at `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    _mount("tmpfs", folder, 0, f"size={size}")
    return folder


def resize(folder, size):
    _mount("tmpfs", folder, REMOUNT, f"size={size}")


def fill(folder, leaving=0):
    """Take all of a disk but `leaving` bytes, as another program might. Removing the file gives them back."""
    disk, filler = os.statvfs(folder), folder / "filler"
    with filler.open("ab") as stream:
        stream.write(bytes(max(disk.f_bavail * disk.f_frsize - leaving, 0)))
    return filler


def make_read_only(folder):
    _mount(folder, folder, BIND)
    kept = os.statvfs(folder).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    _mount(folder, folder, REMOUNT | BIND | READ_ONLY | kept)


def _mount(source, target, flags, options=""):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(os.fsencode(source), os.fsencode(target), b"tmpfs", ctypes.c_ulong(flags), options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))


def _unshared(function, arguments):
    user, group = os.getuid(), os.getgid()
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(NEW_USER | NEW_MOUNTS):
        return UNSUPPORTED
    try:
        for name, line in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(line)
        _mount("none", "/", RECURSIVE | PRIVATE)
    except PermissionError:
        return UNSUPPORTED
    function(*arguments)
    return 0
