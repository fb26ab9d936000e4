"""The manual's examples run as they are written. Those that need released weights are marked `notest`."""

import json
import re
import shlex
from pathlib import Path

import pytest

from latentsmith.training.config_files import gather_settings
from latentsmith.training.settings import TrainSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("latentsmith ")]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands(page, photos, cli, monkeypatch):
    monkeypatch.chdir(photos.parent)
    for line in commands(page):
        done = cli(*shlex.split(line)[1:])
        assert done.code == 0, (line, done.err)


def test_python(photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    names = {}
    exec("\n".join(blocks(ROOT / "docs/python.md", "python")), names)
    assert names["image"].size == (64, 64) and list(names["again"]) == ["a fox", "a hen"] and len(names["cached"]) == 4


def test_the_settings_are_the_ones_in_the_code(tmp_path):
    page = ROOT / "docs/training.md"
    for name, field in TrainSettings.model_fields.items():
        default = "" if field.default is None else json.dumps(field.default)
        assert f"| `{name}` | {default} | {field.description} |" in page.read_text(encoding="utf-8")
    (tmp_path / "job.toml").write_text(*blocks(page, "toml"))
    assert gather_settings({}, tmp_path / "job.toml").steps == 1500


def test_links_lead_somewhere():
    links = [
        page.parent / to
        for page in PAGES
        for to in re.findall(r"\]\(([^):#]+)[^):]*\)", page.read_text(encoding="utf-8"))
    ]
    assert links and [link for link in links if not link.exists()] == []
