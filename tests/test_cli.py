import json
import subprocess
import sys

import pytest
from PIL import Image
from support import stock
from support.datasets import write_files


def test_help_imports_no_torch():
    script = """
import sys
from latentsmith.cli.main import run
for command in ("", "cache", "embed", "train", "sample", "demo", "verify", "serve", "store", "store verify"):
    assert run([*command.split(), "--help"]) == 0
assert "torch" not in sys.modules
"""
    assert "--caption-dropout" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize("name", stock.TRAINABLE)
def test_the_two_commands(photos, models, tmp_path, name):
    def run(*arguments):
        command = [sys.executable, "-m", "latentsmith", *arguments, "--json"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        return json.loads(done.stdout), done.stderr.splitlines()

    trained, said = run(
        "train", "./photos", "--model", models(name), "--trigger", "ohwx cat", "--out", "runs/é cat", "--steps", "2"
    )
    assert (trained["steps"], trained["cache"]["samples"]) == (2, 4)
    assert all(
        line.startswith(("Caching", "Encoding", "Memory", "Training")) for line in said
    )  # No library's warnings.
    assert {path.name for path in (tmp_path / "runs/é cat").iterdir()} >= {
        *("lora.safetensors", "config.toml", "metrics.jsonl", "report.html", "previews", "checkpoints")
    }
    drawn, said = run("sample", "runs/é cat", "--prompt", "ohwx cat on the moon", "--out", "moon.png", "--steps", "2")
    assert len(drawn["loras"]) == 1 and all(line.startswith("Sampling") for line in said)
    with Image.open(tmp_path / "moon.png") as image:
        assert image.size == (64, 64)


def test_cache_and_status(cli, photos, models):
    write_files(photos, {"[red]\x1b[2J.jpg": b"", "[red]\x1b[2J.txt": "x"})
    done = cli("cache", photos, "--model", models("sd15"), "--square", "--resolution", 32, "--json")
    assert done.json["skipped"] == [{"name": "[red]\x1b[2J.jpg", "reason": "is empty"}]
    assert "Skipped [red]\\x1b[2J.jpg: is empty" in done.err
    assert (done.json["samples"], done.json["latents"]) == (4, {"encoded": 4, "reused": 0})
    shelves = cli("store", "status", "--json").json["shelves"]
    assert [(shelf["kind"], shelf["entries"]) for shelf in shelves] == [("latents", 4), ("text", 5)]
    assert "9 entries" in cli("store", "status").out and "0 damaged" in cli("store", "verify").out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("cahce", "cache"),
        ("cache PHOTOS", "--model"),
        ("cache nowhere --model MODEL", "nowhere does not exist"),
        ("cache PHOTOS --model klien-4b", "Did you mean 'klein-4b'"),
        ("cache PHOTOS --model PHOTOS/0.png", "holds no weights"),
        ("cache PHOTOS --model MODEL --device cuda:99", "no device"),
        ("cache PHOTOS --model MODEL --store PHOTOS/0.png", "is a file"),
        ("cache PHOTOS --model MODEL --store PHOTOS/0.png/store", "Not a directory"),
        ("cache odd://x --model MODEL", "odd"),
        ("train PHOTOS --model MODEL", "--out"),
        ("train PHOTOS --model MODEL --out run --rank 0", "rank"),
        ("train PHOTOS --model MODEL --out run --rnak 4", "--rnak"),
        ("train PHOTOS --model MODEL --out run --resolution 100", "96 or 104"),
        ("train PHOTOS --model MODEL --out PHOTOS/0.png", "run folder"),
        ("train --config none.toml", "none.toml"),
        ("sample MODEL --prompt x --out x.png --size 100x64", "Try 96x64"),
        ("sample MODEL --prompt x --out x.png --size big", "WIDTHxHEIGHT"),
        ("sample MODEL --prompt x --out x.png --sampler heun", "dpmpp-2m"),
        ("sample MODEL --prompt x --out x.png --guidance nan", "Guidance"),
        ("sample MODEL --prompt x --out x.png --lora none.safetensors:0.5", "no LoRA"),
        ("sample MODEL --prompt x --out x.png --lora PHOTOS/0.png", "holds no weights"),
        ("sample MODEL --prompt x --out x", ".png"),
        ("sample MODEL --prompt x --out PHOTOS/0.png/x.png", "not a folder"),
        ("store verify --store nowhere", "no store"),
    ],
)
def test_mistakes_exit_2_before_any_weights_are_loaded(cli, photos, models, loads, monkeypatch, tmp_path, line, words):
    monkeypatch.chdir(tmp_path)
    done = cli(*(word.replace("PHOTOS", str(photos)).replace("MODEL", str(models("sd15"))) for word in line.split()))
    assert (done.code, done.out, loads) == (2, "", [])
    assert done.err.startswith("Error: ") and words in done.err
