"""The contract of each family that has a `StockModel`, and the faults that it must be seen to catch."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from support import plain, stock
from support.contract import TRAPS
from support.datasets import make_image, write_files, write_photos
from support.fake_gpu import META, fake_gpu
from support.runs import PARITY_DB, QUIET, metric, ours

import latentsmith
from latentsmith.compute.devices import Placement
from latentsmith.diagnostics.steps import EAGER, OurStep, StepInputs
from latentsmith.models.registry import open_model

MODELS = stock.described()
TRAINED = [next(iter(each)) for each in stock.described_families()]
FAULTS = [(name, trap) for name in TRAINED for trap in MODELS[name].faults()]
CPU = Placement(torch.device("cpu"), torch.float32)
CAPTIONS = ["", "a red fox", "\ncafé {à} Zürich 夕焼け 🌅\n", "far too long " * 100]
UNEVEN = ["a hen", "a red house by the sea at sunset, " * 3]
DRAWING = {"size": (96, 64), "steps": 3, "seed": 5}
theirs = cache(stock.load)  # For tests that do not change it.


def asked_of(name):
    return DRAWING | ({"negative": "blurry"} if MODELS[name].is_guided else {"guidance": 1.0})


@cache
def their_image(model):
    return stock.draw(theirs(model), "a red fox", **asked_of(model.name))


@cache
def their_text(model):
    with torch.no_grad():
        return [MODELS[model.name].text(theirs(model), caption) for caption in CAPTIONS]


def used(conditioning):
    """One sample's, without the rows that its mask hides."""
    own = {key: tensor for key, tensor in conditioning.items() if key != "text_mask"}
    return own | ({"hidden": own["hidden"][conditioning["text_mask"] > 0]} if "text_mask" in conditioning else {})


def compare_text(model, work):
    """Through the store, and straight from the encoder as one batch."""
    vectors = latentsmith.embed(CAPTIONS, model, store=work.folder / "store", device="cpu")
    batch = open_model(model).text.load(CPU).encode(CAPTIONS)
    for index, (caption, expected) in enumerate(zip(CAPTIONS, their_text(model), strict=True)):
        for result in (vectors[caption], {key: tensor[index] for key, tensor in batch.items()}):
            torch.testing.assert_close(used(result)["hidden"], expected, rtol=0, atol=1e-4)


def compare_image(model, work):
    assert stock.psnr(ours(model, **asked_of(model.name)), their_image(model)) >= PARITY_DB


def compare_step(model, work, **settings):
    """The last step, on captions of unlike lengths together, against each sample by itself with no padding."""
    source = write_photos(work.folder / "photos", len(UNEVEN), [(96, 64)])
    write_files(source, {f"{index}.txt": caption for index, caption in enumerate(UNEVEN)})
    given = QUIET | {"batch_size": len(UNEVEN), "timesteps": "shifted", "max_grad_norm": 1e6} | settings
    given = {key: value for key, value in given.items() if value is not None}
    latentsmith.train(source, model, run := work.folder / "run", **given)
    described, pipeline, step = MODELS[model.name], stock.load(model), work.steps[-1]
    weights, losses, lengths = plain.adapt(pipeline, step.weights, alpha=8), [], set()
    for batch, index in [(each, index) for each in step.batches for index in range(len(each.clean))]:
        clean, noise = batch.clean[[index]], batch.noise[[index]]
        own = used({key: tensor[index] for key, tensor in batch.conditioning.items()})
        level, shift = torch.special.ndtri(batch.quantile[[index]].float()).sigmoid(), described.shift(pipeline, clean)
        sigma = shift * level / (1 + (shift - 1) * level)
        velocity = described.velocity(pipeline, clean.lerp(noise, sigma), sigma, {k: v[None] for k, v in own.items()})
        losses.append((velocity - (noise - clean)).square().mean())
        lengths.add(len(own["hidden"]))
    loss = torch.stack(losses).mean()
    loss.backward()
    assert len(losses) == len(lengths) == len(UNEVEN)
    assert metric(run, "loss")[given["steps"]] == pytest.approx(loss.item(), rel=1e-5)
    unused = {key for key in weights if described.unused and described.unused in key}
    plain.assert_same_gradients(step.gradients, {key: weights[key] for key in weights.keys() - unused})
    return run


def compare_lora_step(model, work):
    """The second, since half of a new LoRA's gradients are zero."""
    return compare_step(model, work, alpha=8, lr=1e-2)


COMPARISONS = {"text": compare_text, "image": compare_image, "step": compare_lora_step}


@pytest.fixture
def work(tmp_path, steps):
    return SimpleNamespace(folder=tmp_path, steps=steps)


@pytest.mark.parametrize("name", TRAINED)
def test_text_matches_and_only_the_rows_that_are_used_are_stored(models, name, work):
    compare_text(models(name), work)
    shards = work.folder.glob("store/text/*/shards/*")
    stored = [len(rows) for shard in shards for key, rows in load_file(shard).items() if key.endswith("/hidden")]
    assert sorted(stored) == sorted(map(MODELS[name].stored_rows, their_text(models(name))))


@pytest.mark.parametrize("name", TRAINED)
def test_stored_latents(models, name, tmp_path):
    source = write_photos(tmp_path / "one", 1, [(64, 64)])
    latentsmith.cache(source, models(name), store=tmp_path / "store", resolution=64, no_text=True, device="cpu")
    [shard] = tmp_path.glob("store/latents/*/shards/*")
    stored = {key.partition("/")[2]: tensor[None] for key, tensor in load_file(shard).items()}
    with torch.no_grad():
        expected = MODELS[name].latents(theirs(models(name)), make_image(0))
    torch.testing.assert_close(stored, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_images(models, name, work):
    compare_image(models(name), work)


@pytest.mark.parametrize("name", TRAINED)
def test_a_lora_step_matches_and_diffusers_loads_what_it_trained(models, name, work):
    run = compare_lora_step(models(name), work)
    image, files = ours(run, **asked_of(name)), [run / "lora.safetensors"]
    assert stock.psnr(image, their_image(models(name))) < PARITY_DB - 10
    for target in MODELS[name].lora_exports:
        latentsmith.export(run, to=target, out=(file := work.folder / f"{target}.safetensors"))
        files.append(file)
    for file in files:
        pipeline = stock.load(models(name))
        pipeline.load_lora_weights(file.parent, weight_name=file.name)
        assert stock.psnr(image, stock.draw(pipeline, "a red fox", **asked_of(name))) >= PARITY_DB, file.name


@pytest.mark.parametrize("name", TRAINED)
def test_a_full_step_matches(models, name, work):
    run = compare_step(models(name), work, full=True, steps=1, ema=0, rank=None)
    saved = stock.denoiser(stock.load(run / "model", name=name)).state_dict()
    [step] = work.steps
    assert all(saved[key].equal(old) != (key in step.gradients) for key, old in step.weights.items() if old.ndim == 2)


@pytest.mark.parametrize("name", TRAINED)
def test_doctors_leanest_step_keeps_every_tensor_on_the_device(models, name):
    mode = {**EAGER, "quantize": "int8", "offload": 1, "gradient_checkpointing": True}
    inputs = StepInputs.of(open_model(models(name)), replace(CPU, dtype=torch.bfloat16), 96, mode)
    plan = inputs.plan().on(META)
    with fake_gpu():
        step = OurStep(inputs._replace(placement=plan.denoiser), plan)
        step()
    assert len(plan.checkpointed) == plan.blocks > 0 and all(each.is_meta for each in step.parameters.values())


@pytest.mark.parametrize("name", TRAINED)
def test_every_trap_has_a_fault(name):
    assert MODELS[name].faults().keys() >= TRAPS


@pytest.mark.parametrize(("name", "trap"), FAULTS)
def test_a_planted_fault_is_caught(models, name, trap, work, monkeypatch):
    """By a comparison, and not by an assertion inside the code that it was planted in."""
    model, fault = models(name), MODELS[name].faults()[trap]
    {"image": their_image, "text": their_text, "step": theirs}[fault.caught_by](model)
    fault.plant(monkeypatch)
    with pytest.raises(AssertionError) as caught:
        COMPARISONS[fault.caught_by](model, work)
    assert not any(each.frame.f_globals["__name__"].startswith("latentsmith") for each in caught.traceback)
