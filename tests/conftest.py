import gc
import json
import os
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.hub import Hub

# Set before torch and the Hub's client are imported. Only `published` reaches the real Hub.
HUB, REAL_HUB = (
    Hub(),
    os.environ.setdefault("REAL_HF_ENDPOINT", os.environ.get("HF_ENDPOINT", "https://huggingface.co")),
)
os.environ |= {"HF_ENDPOINT": HUB.url, "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_OFFLINE": "0", "OMP_NUM_THREADS": "1"}
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


gc.set_threshold(50_000)


def pytest_ignore_collect(collection_path, config):
    """`-m cuda` and `-m mps` are run on machines that lack the browser and the extras, which other files import."""
    if config.option.markexpr not in ("cuda", "mps") or not collection_path.match("test_*.py"):
        return None
    return not re.search(r"mark\.(cuda|mps)|getattr\(pytest\.mark", collection_path.read_text("utf-8"))


def pytest_collection_modifyitems(items):
    """Long files go first, so that no worker is left alone with one at the end."""
    tiers = ("cluster", "browser", "slow")
    marked = {(item.path, tier) for item in items for tier in tiers if item.get_closest_marker(tier)}
    items.sort(key=lambda item: [(item.path, tier) not in marked for tier in tiers])


def pytest_runtest_setup(item):
    # Every stage ends with a collection, which takes 0.4 s if it has to look through all that torch and diffusers hold.
    gc.collect()
    gc.freeze()
    for device in ("cuda", "mps"):
        if item.get_closest_marker(device):
            import torch

            if not getattr(torch, device).is_available():
                pytest.skip(f"this machine has no {device} device")


@pytest.fixture(autouse=True)
def own_cache_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("LATENTSMITH_MODELS_DIR", raising=False)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A function from the name of a tiny stock model to its folder, which tests must not change."""
    from support import stock

    return cache(lambda name, seed=0: stock.write(name, tmp_path_factory.mktemp("model") / name, seed))


@pytest.fixture(scope="session")
def published():
    """A function from a small public model's Hub id and files to its folder."""
    from huggingface_hub import errors, hf_hub_download

    def download(repo, *files):
        try:
            return [Path(hf_hub_download(repo, file, endpoint=REAL_HUB)).parent for file in files][-1]
        except errors.LocalEntryNotFoundError:
            pytest.skip(f"{repo} cannot be downloaded here")

    return download


@pytest.fixture
def photos(tmp_path):
    from support.datasets import write_photos

    return write_photos(tmp_path / "photos")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "downloads"))
    HUB.reset()
    return HUB


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Gives its `code`, `out` and `err`, and `json` where that was asked for."""
    from latentsmith.cli.main import run

    def command(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(
            code=code, out=out, err=err, json=json.loads(out) if "--json" in arguments and out else None
        )

    return command


@pytest.fixture
def loads(monkeypatch):
    """The names of the folders that weights are read from, in order."""
    from latentsmith.weights import loader

    seen, read = [], loader._tensors
    monkeypatch.setattr(loader, "_tensors", lambda path: seen.append(path.parent.name) or read(path))
    return seen


@pytest.fixture
def train(photos, models, tmp_path):
    """Train briefly on `photos`, and give the run folder."""
    from support.runs import QUIET

    import latentsmith

    def run(name="sd15", out="run", source=photos, **settings):
        latentsmith.train(source, models(name), tmp_path / out, **QUIET | settings)
        return tmp_path / out

    return run


@pytest.fixture
def seen(monkeypatch):
    """Every batch that a step trains on."""
    from latentsmith.training.trainer import Trainer

    batches, step = [], Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda self, these: batches.extend(these) or step(self, these))
    return batches


@pytest.fixture
def steps(monkeypatch):
    """For each step: its `batches`, the `weights` that it began with, and its `gradients` after clipping."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    from latentsmith.training.trainer import Trainer

    taken, step = [], Trainer.train_step

    def watched(self, batches):
        weights = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        taken.append(SimpleNamespace(batches=batches, weights=weights, gradients={}))
        with register_optimizer_step_pre_hook(
            lambda *_: taken[-1].gradients.update(
                {name: p.grad.clone() for name, p in self.parameters.items() if p.grad is not None}
            )
        ):
            return step(self, batches)

    monkeypatch.setattr(Trainer, "train_step", watched)
    return taken


@pytest.fixture(scope="module")
def graphs_are_traced_once():
    from support.packages import remembered_capture

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("latentsmith.exporters.coreml.parts.capture", remembered_capture)
        yield
