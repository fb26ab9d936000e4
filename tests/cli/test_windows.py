"""Windows' refusals, simulated: files that another program has open, and an output that lacks most characters."""

import errno
import io
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.datasets import write_files
from support.runs import QUIET, contents, flags, shorten_captions

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.cli import main
from latentsmith.files import atomic


@pytest.fixture
def held(monkeypatch):
    """Nothing moves, replaces or deletes a file for which `when` is true, until there have been `waits` pauses."""
    held = SimpleNamespace(when=lambda path: False, waits=float("inf"), waited=[])

    def refusing(change):
        def changed(*paths, **options):
            if len(held.waited) < held.waits and any(held.when(Path(path)) for path in paths):
                error = PermissionError(errno.EACCES, "Access is denied")
                error.winerror = 5
                raise error
            return change(*paths, **options)

        return changed

    for name in ("rename", "replace", "unlink"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    monkeypatch.setattr(atomic, "sleep", held.waited.append)
    return held


def write(path, text):
    with atomic.atomic(path) as scratch:
        if path.name == "folder":
            scratch.mkdir()
        (scratch / "inner" if path.name == "folder" else scratch).write_text(text)


@pytest.mark.parametrize(
    ("name", "open_one"),
    [
        ("file", "file"),
        *(("folder", each) for each in ("folder", ".folder.partial", ".folder.latentsmith-old", "inner")),
    ],
)
def test_what_a_scanner_holds_for_a_moment_is_replaced(held, tmp_path, name, open_one):
    write(tmp_path / name, "old")
    held.when, held.waits = lambda path: path.name == open_one, 3
    write(tmp_path / name, "new")
    assert len(held.waited) == 3 and list(contents(tmp_path).values()) == [b"new"]


@pytest.mark.parametrize("name", ["file", "folder"])
def test_what_stays_held_is_named_and_kept(held, tmp_path, name):
    write(tmp_path / name, "old")
    held.when = lambda path: path.name == name
    with pytest.raises(LatentsmithError, match=f"{name}: Access is denied. If another program has it open"):
        write(tmp_path / name, "new")
    assert 1 < sum(held.waited) < 5 and list(contents(tmp_path).values()) == [b"old"]


def test_other_faults_are_not_waited_for(held, tmp_path):
    with pytest.raises(FileNotFoundError):
        atomic.rename(tmp_path / "absent", tmp_path / "file")
    assert held.waited == []


def test_shards_that_a_scanner_holds_are_replaced(held, photos, tmp_path):
    def dump(seed):
        latentsmith.cache(photos, "starter", output_dir=tmp_path / "shards", resolution=64, seed=seed, device="cpu")
        return (tmp_path / "shards/shard-000000.pt").read_bytes()

    before = dump(0)
    held.when, held.waits = lambda path: path == tmp_path / "shards/shard-000000.pt", 2
    assert dump(1) != before and len(held.waited) == 2


def test_a_run_outlasts_a_program_that_holds_its_loras(held, cli, photos, models, tmp_path, monkeypatch):
    def train(steps):
        settings = QUIET | {"steps": steps, "save_every": 1, "keep_loras": 1}
        done = cli("train", photos, "--model", models("klein"), "--out", run, *flags(settings))
        assert done.code == 0, done.err
        return done.err

    shorten_captions(monkeypatch)
    run = tmp_path / "run"
    top, first, last = (
        run / f"{each}lora.safetensors" for each in ("", *(f"checkpoints/step-00000{n}/" for n in "13"))
    )
    train(1)
    held.when = lambda path: path in (top, first)
    said = train(3)
    assert f"this step's LoRA is {last}. The same command tries again" in said and f"Cannot remove {first}" in said
    assert top.read_bytes() == first.read_bytes() != last.read_bytes()
    held.when = lambda path: False
    assert "out of date" not in train(3) and top.read_bytes() == last.read_bytes()


def test_a_cjk_file_name_is_escaped_on_a_cp1252_output(photos, monkeypatch):
    write_files(photos, {"猫é.png": "not an image"})
    out = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", out)
    monkeypatch.setattr(sys, "argv", ["latentsmith", "check", str(photos)])
    monkeypatch.setattr(main, "tune_process", lambda: None)  # It would outlast the test.
    with pytest.raises(SystemExit) as ended:
        main.main()
    assert ended.value.code == 0 and b"\\u732b\xe9.png" in out.buffer.getvalue()
