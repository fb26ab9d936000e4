"""A family and a kind of adapter from outside the package train and sample, and agree with stock diffusers."""

import pytest
import torch
from safetensors.torch import load_file
from support import stock, toy
from support.datasets import write_files
from support.runs import PARITY_DB, QUIET, metric

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.lora.registry import KINDS
from latentsmith.models import registry

CAPTIONS = ["a fox", "a red house by the sea at sunset", "", "two hens"]
SETTINGS = QUIET | {"square": True, "batch_size": 4, "lr": 0.1}


@pytest.fixture
def model(models, monkeypatch):
    monkeypatch.setitem(stock.BUILDERS, "toy", toy.pipeline)
    monkeypatch.setattr(registry, "FAMILIES", (*registry.FAMILIES, toy.ToyFamily))
    monkeypatch.setitem(KINDS, "gain", toy.Gain)
    return models("toy")


@pytest.fixture
def source(photos):
    write_files(photos, {f"{index}.txt": caption or "x" for index, caption in enumerate(CAPTIONS)})
    return photos


def generated(pipeline):
    options = {"num_inference_steps": 3, "true_cfg_scale": 1, "generator": torch.Generator().manual_seed(0)}
    return pipeline("a red fox", width=64, height=64, **options).images[0]


def test_only_real_rows_are_stored_and_come_back_as_the_pipelines(model, tmp_path):
    embedded = latentsmith.embed(CAPTIONS[:2], model, out=tmp_path / "text.safetensors", store=tmp_path / "store")
    pipeline, lengths = toy.load(model), []
    for caption in CAPTIONS[:2]:
        [theirs], _ = pipeline.encode_prompt(caption)
        torch.testing.assert_close(embedded[caption], {"hidden": theirs}, rtol=0, atol=1e-4)
        lengths.append(len(theirs))
    stored = [t for shard in tmp_path.glob("store/text/*/shards/*") for t in load_file(shard).values() if t.ndim == 2]
    assert sorted(map(len, stored)) == lengths
    assert lengths[0] < lengths[1]


def test_each_sample_of_a_batch_has_the_loss_that_it_has_alone_with_no_padding(
    model, source, tmp_path, seen, monkeypatch
):
    latentsmith.train(source, model, tmp_path / "run", timesteps="uniform", **SETTINGS | {"steps": 1})
    [batch], pipeline, losses = seen, toy.load(model), []
    lengths = batch.conditioning["text_mask"].sum(1).int().tolist()
    for index, length in enumerate(lengths):
        clean, noise, time = batch.clean[[index]], batch.noise[[index]], batch.quantile[[index]]
        noisy, target = (pipeline._pack_latents(x, 1, 16, 8, 8) for x in (clean.lerp(noise, time), noise - clean))
        text = batch.conditioning["hidden"][[index], :length]
        prediction = pipeline.transformer(noisy, text, timestep=time, img_shapes=[[(1, 4, 4)]]).sample
        losses.append((prediction - target).square().mean().item())
    assert len(set(lengths)) == 4
    assert metric(tmp_path / "run", "loss") == pytest.approx({1: sum(losses) / 4}, rel=1e-5)

    monkeypatch.setattr(toy, "TEXT_MASK", "dropped")
    latentsmith.train(source, model, tmp_path / "unmasked", timesteps="uniform", **SETTINGS | {"steps": 1})
    assert metric(tmp_path / "unmasked", "loss") != pytest.approx({1: sum(losses) / 4}, rel=1e-5)


def test_its_lora_loads_in_diffusers(model, source, tmp_path):
    run = latentsmith.train(source, model, tmp_path / "run", **SETTINGS | {"preview_every": 2})["out"]
    pipeline = toy.load(model)
    base = generated(pipeline)
    pipeline.load_lora_weights(run, weight_name="lora.safetensors")
    theirs = generated(pipeline)
    assert stock.psnr(latentsmith.sample(run, "a red fox"), theirs) >= PARITY_DB
    assert stock.psnr(base, theirs) < PARITY_DB - 10
    assert len(list(tmp_path.glob("run/previews/*.png"))) == 4


def test_another_kind_of_adapter_trains_resumes_samples_and_merges(model, source, tmp_path):
    settings = SETTINGS | {"adapter": "gain", "lr": 0.3}
    forecast = latentsmith.check(source, model, **settings | {"steps": 3})
    whole = latentsmith.train(source, model, tmp_path / "whole", **settings | {"steps": 3})["weights"]
    latentsmith.train(source, model, run := tmp_path / "run", **settings)
    assert latentsmith.train(source, model, run, **settings | {"steps": 3})["resumed_from"] == 2
    gains = load_file(run / "lora.safetensors")
    torch.testing.assert_close(gains, load_file(whole), rtol=0, atol=0)
    assert (len(gains), forecast["problems"]) == (10, [])

    pipeline = toy.load(model)
    base = generated(pipeline)
    for key, gain in gains.items():
        pipeline.transformer.get_submodule(key.removeprefix("transformer.").removesuffix(".gain")).weight.data *= (
            1 + gain
        )
    assert stock.psnr(latentsmith.sample(run, "a red fox"), generated(pipeline)) >= PARITY_DB
    assert stock.psnr(base, generated(pipeline)) < PARITY_DB - 10
    assert latentsmith.export(run, to="diffusers", out=tmp_path / "merged")["verified"]
    torch.testing.assert_close(
        toy.load(tmp_path / "merged").transformer.state_dict(), pipeline.transformer.state_dict()
    )

    with pytest.raises(LatentsmithError, match="is a gain adapter, and this run trains a LoRA"):
        latentsmith.train(source, model, tmp_path / "other", init_lora=run, **SETTINGS)
    with pytest.raises(LatentsmithError, match=r"no --adapter oft\. Use lora or .* or gain"):
        latentsmith.train(source, model, tmp_path / "other", adapter="oft", **SETTINGS)


@pytest.mark.parametrize("target", ["single-file", "comfy", "kohya", "webgpu", "coreml"])
def test_an_export_that_the_family_lacks_is_refused_before_any_work(model, tmp_path, loads, target):
    with pytest.raises(LatentsmithError, match=r"\btoy\b.*--to diffusers"):
        latentsmith.export(model, to=target, out=tmp_path / "out.safetensors")
    assert (loads, list(tmp_path.iterdir())) == ([], [])
