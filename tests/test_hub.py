import pytest
from support import stock
from support.runs import QUIET, ours

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.families.registry import open_model

KLEIN = "black-forest-labs/FLUX.2-klein-base-4B"


def weights(hub):
    return sorted(file for file in hub.downloaded if file.endswith((".safetensors", ".bin", ".ckpt")))


@pytest.fixture
def klein(hub, models, tmp_path):
    """A sharded klein under its released name, among files that no stage needs."""
    folder = stock.copy(models("klein"), tmp_path / "published")
    (folder / "text_encoder/model.safetensors").unlink()
    stock.load(models("klein")).text_encoder.save_pretrained(folder / "text_encoder", max_shard_size="100KB")
    for name in (
        "flux-2-klein-base-4b.safetensors",
        "vae/diffusion_pytorch_model.fp16.safetensors",
        "vae/diffusion_pytorch_model.bin",
    ):
        (folder / name).write_bytes(b"not needed")
    hub.models[KLEIN] = folder
    return folder


def test_each_stage_downloads_only_what_it_needs(hub, klein, photos, models, tmp_path):
    latentsmith.cache(photos, klein, device="cpu")
    summary = latentsmith.cache(photos, "klein-4b", device="cpu")
    assert summary["latents"] == summary["text"] == {"encoded": 0, "reused": 4}
    assert weights(hub) == []  # The Hub's digests identify the weights.

    latentsmith.train(photos, "klein-4b", tmp_path / "run", **QUIET)
    assert weights(hub) == ["transformer/diffusion_pytorch_model.safetensors"]

    assert ours("klein-4b").tobytes() == ours(models("klein")).tobytes()
    shards = sorted(f"text_encoder/{path.name}" for path in klein.glob("text_encoder/*.safetensors"))
    fetched = [file for file in weights(hub) if file in shards]
    assert 0 < len(fetched) < len(shards)  # Not the layers above the last that is read.
    assert weights(hub)[len(fetched) :] == [
        f"{part}/diffusion_pytorch_model.safetensors" for part in ("transformer", "vae")
    ]


def test_what_was_downloaded_works_without_the_hub(hub, klein, photos, tmp_path):
    latentsmith.cache(photos, "klein-4b", device="cpu")
    hub.is_up = False
    assert latentsmith.cache(photos, "klein-4b", device="cpu")["text"] == {"encoded": 0, "reused": 4}
    with pytest.raises(LatentsmithError, match=r"transformer.* has not been downloaded, and the Hub cannot be reached"):
        open_model("klein-4b").denoiser_files.identity()
    with pytest.raises(LatentsmithError, match="has not been downloaded, and the Hub cannot be reached"):
        latentsmith.train(photos, "klein-4b", tmp_path / "run", **QUIET)
    hub.is_up = True
    latentsmith.train(photos, "klein-4b", tmp_path / "run", **QUIET)
    hub.is_up = False
    assert latentsmith.train(photos, "klein-4b", tmp_path / "run", **QUIET | {"steps": 3})["resumed_from"] == 2
    assert ours(tmp_path / "run").size == (64, 64)


def test_gated(hub, klein):
    hub.gated.add(KLEIN)
    with pytest.raises(
        LatentsmithError, match=f"gated. Accept its licence at https://huggingface.co/{KLEIN}.*hf auth login"
    ):
        ours("klein-4b")


def test_unknown(hub):
    with pytest.raises(LatentsmithError, match="runs/cta is not a folder here, and the Hub does not offer it"):
        ours("runs/cta")


def test_unreachable(hub):
    hub.is_up = False
    with pytest.raises(LatentsmithError, match=r"stable-diffusion-v1-5.*cannot be reached.*give its folder"):
        ours("sd15")


def test_a_new_commit_does_not_hide_what_was_downloaded(hub, klein, monkeypatch):
    expected = ours("klein-4b")
    monkeypatch.setattr("support.hub.COMMIT", "1" * 40)
    before = weights(hub)
    open_model("klein-4b")
    hub.is_up = False
    assert ours("klein-4b").tobytes() == expected.tobytes() and weights(hub) == before


def test_a_run_may_be_named_after_its_alias(hub, klein, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for steps in (1, 2):
        assert latentsmith.train(photos, "klein-4b", "klein-4b", **QUIET | {"steps": steps})["steps"] == steps
    assert len(ours("./klein-4b").info["settings"]["loras"]) == 1
