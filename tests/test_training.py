import gc
import math
import statistics
import tomllib
from collections import Counter

import diffusers
import peft
import pytest
import torch
from PIL import Image
from support import stock
from support.datasets import write_files, write_photos
from support.runs import PARITY_DB, QUIET, metric, ours, state

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.diffusion.flow import Flow
from latentsmith.encoders.base import TextEncoder
from latentsmith.families.autoencoder import Decoder, Encoder
from latentsmith.training import previews
from latentsmith.training.trainer import Trainer


@pytest.fixture
def seen(monkeypatch):
    """Every batch that a step trains on."""
    batches, step = [], Trainer.train_step
    monkeypatch.setattr(Trainer, "train_step", lambda self, these: batches.extend(these) or step(self, these))
    return batches


def stock_loss(pipeline, batch):
    """One batch's loss, as diffusers' own training scripts compute it."""
    clean, noise, hidden = batch.clean, batch.noise, batch.conditioning["hidden"]
    if hasattr(pipeline, "unet"):
        scheduler, times = (
            diffusers.DDPMScheduler.from_config(pipeline.scheduler.config),
            (batch.quantile * 1000).long(),
        )
        target = noise if scheduler.config.prediction_type == "epsilon" else scheduler.get_velocity(clean, noise, times)
        prediction = pipeline.unet(scheduler.add_noise(clean, noise, times), times, hidden).sample
    else:
        from diffusers.pipelines.flux.pipeline_flux import calculate_shift

        unshifted = torch.tensor([statistics.NormalDist().inv_cdf(q) for q in batch.quantile.tolist()]).sigmoid()
        sigma = pipeline.scheduler.time_shift(calculate_shift(clean[0, 0].numel()), 1.0, unshifted)
        noisy, target = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1)), pipeline._pack_latents(noise - clean)
        ids = {"img_ids": pipeline._prepare_latent_ids(clean), "txt_ids": pipeline._prepare_text_ids(hidden)}
        prediction = pipeline.transformer(pipeline._pack_latents(noisy), hidden, sigma, **ids).sample
    return torch.nn.functional.mse_loss(prediction, target)


@pytest.mark.parametrize("name", ["sd15", "sd15-v", "klein"])
def test_steps_match_plain_diffusers_and_peft(train, models, seen, name):
    """With uneven accumulated batches, clipping and alpha unlike rank."""
    run = train(name, batch_size=2, accumulate=3, alpha=8, lr=1e-2, max_grad_norm=0.001, seed=3)
    assert sorted(len(batch.clean) for batch in seen[:3]) == [1, 1, 2]
    pipeline, trained = stock.load(models(name)), state(run, 2)
    network = stock.denoiser(pipeline)
    torch.manual_seed(3)
    network.add_adapter(
        peft.LoraConfig(r=4, lora_alpha=8, target_modules="|".join({k.partition(".lora_")[0] for k in trained}))
    )
    weights = {key: value for key, value in network.named_parameters() if value.requires_grad}
    optimizer = torch.optim.AdamW(weights.values(), lr=1e-2)
    for step in (1, 2):
        loss = sum(stock_loss(pipeline, batch) * len(batch.clean) / 4 for batch in seen[3 * step - 3 : 3 * step])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), 0.001)
        optimizer.step()
        optimizer.zero_grad()
        assert metric(run, "loss")[step] == pytest.approx(loss.item(), rel=1e-5)
        assert metric(run, "grad_norm")[step] == pytest.approx(norm.item(), rel=1e-3) and norm > 0.001
    torch.testing.assert_close(trained, weights, rtol=0, atol=1e-3)


def test_flow_times_are_logit_normal_and_noisier_for_large_pictures():
    def times(side):
        clean = torch.zeros(3, 1, side, side)
        return Flow({}, None).add_noise(clean, clean, torch.tensor([0.15866, 0.5, 0.84134])).time.logit().tolist()

    assert times(16) == pytest.approx([-0.5, 0.5, 1.5], abs=1e-3)
    assert times(64) == pytest.approx([0.15, 1.15, 2.15], abs=1e-3)


def test_each_picture_keeps_its_caption_and_its_repeats(train, models, tmp_path, seen):
    colours = {"red": "3_a", "blue": "1_b"}
    for colour, folder in colours.items():
        write_files(tmp_path / "two" / folder, {"x.txt": colour})
        Image.new("RGB", (64, 64), colour).save(tmp_path / "two" / folder / "x.png")
    train("klein", source=tmp_path / "two", steps=6, batch_size=2)
    pipeline, counts = stock.load(models("klein")), Counter()
    for colour in colours:
        with torch.no_grad():
            latents = pipeline._encode_vae_image(
                pipeline.image_processor.preprocess(Image.new("RGB", (64, 64), colour)), None
            )
            text = pipeline.encode_prompt(colour)[0]
        for batch in seen:
            for clean, hidden in zip(batch.clean, batch.conditioning["hidden"], strict=True):
                is_picture = torch.allclose(clean, latents[0], atol=1e-3)
                assert is_picture == torch.allclose(hidden, text[0], atol=1e-4)
                counts[colour] += is_picture
    assert counts == {"red": 9, "blue": 3}


def test_small_buckets_are_all_trained_on_with_fresh_latents(train, tmp_path, seen):
    train(source=write_photos(tmp_path / "three", count=3), batch_size=2, steps=6)
    first, second = ({batch.clean.shape: batch.clean for batch in epoch} for epoch in (seen[:3], seen[3:]))
    assert len(first) == 3 and first.keys() == second.keys()
    assert not any(torch.equal(first[shape], second[shape]) for shape in first)  # A new draw from the posterior.


def test_caption_dropout_takes_effect_with_no_new_cache(train, photos, models, seen, loads):
    latentsmith.cache(photos, models("sd15"), device="cpu")
    loads.clear()
    train(caption_dropout=0.5, steps=30)
    assert loads == ["unet"]
    with torch.no_grad():
        empty = stock.load(models("sd15")).encode_prompt("", "cpu", 1, False)[0]
    assert 8 <= sum(torch.allclose(batch.conditioning["hidden"], empty, atol=1e-5) for batch in seen) <= 22


@pytest.mark.parametrize("name", stock.TRAINABLE)
def test_only_the_denoiser_is_in_memory_during_steps(train, monkeypatch, name):
    step, alive = Trainer.train_step, []

    def checked(self, batches):
        alive.append(
            [type(each) for each in gc.get_objects() if issubclass(type(each), TextEncoder | Encoder | Decoder)]
        )
        return step(self, batches)

    gc.collect()
    monkeypatch.setattr(Trainer, "train_step", checked)
    train(name, preview_every=1, preview_steps=1, preview_prompt="a new prompt")
    assert alive == [[], []]


@pytest.mark.parametrize("name", stock.TRAINABLE)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_keeps_float32_adapters(train, monkeypatch, name, dtype):
    wide, dtypes, step = train(name, out="wide", lr=1e-3), set(), Trainer.train_step

    def checked(self, batches):
        dtypes.update((parameter.requires_grad, parameter.dtype) for parameter in self.network.parameters())
        return step(self, batches)

    monkeypatch.setattr(Trainer, "train_step", checked)
    narrow = train(name, dtype=dtype, lr=1e-3)
    assert dtypes == {(True, torch.float32), (False, getattr(torch, dtype))}
    assert metric(narrow, "loss") == pytest.approx(metric(wide, "loss"), rel=0.02)
    assert metric(narrow, "grad_norm") == pytest.approx(metric(wide, "grad_norm"), rel=0.1)


@pytest.mark.parametrize("name", stock.TRAINABLE)
def test_gradient_checkpointing_changes_nothing(train, name):
    runs = [train(name, out=str(on), gradient_checkpointing=on) for on in (False, True)]
    torch.testing.assert_close(*(state(run, 2) for run in runs), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_learning_rate_schedules(train, schedule, shares):
    rates = metric(train(lr=0.01, lr_schedule=schedule, warmup=2, steps=5), "lr")
    assert list(rates.values()) == pytest.approx([0.01 * share for share in shares])


def test_validation_noise_is_fixed_and_held_out_pictures_are_unseen(train, tmp_path, seen):
    run = train(source=write_photos(tmp_path / "three", count=3), lr=1e-30, validate_every=3, steps=4, holdout=1)
    losses = metric(run, "validation_loss")
    assert list(losses) == [0, 3, 4] and len(set(losses.values())) == 1
    assert len({batch.clean.shape for batch in seen}) == 2
    with pytest.raises(LatentsmithError, match="leaves none"):
        train(out="other", holdout=4)


def test_previews_are_what_sample_draws_and_leave_training_alone(train, models):
    run = train(lr=1e-2, preview_every=1, validate_every=1, preview_prompt=["a red fox"], preview_steps=3)
    for step, model in ((0, models("sd15")), (2, run)):
        with Image.open(run / f"previews/step-{step:06d}-0.png") as preview:
            assert stock.psnr(preview, ours(model, guidance=None)) >= PARITY_DB
    torch.testing.assert_close(state(run, 2), state(train(out="plain", lr=1e-2), 2), rtol=0, atol=0)


def test_a_failed_preview_does_not_stop_training(train, monkeypatch, capsys):
    def fail(*_):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(previews, "decode", fail)
    assert list(metric(train(preview_every=1, preview_steps=1), "loss")) == [1, 2]
    assert "preview at step 1 failed, and training goes on: no room" in capsys.readouterr().err


def test_a_diverging_run_stops_with_its_last_good_weights(train, tmp_path):
    with pytest.raises(LatentsmithError, match=r"not finite.*--lr"):
        train(lr=1e30, steps=9, save_every=1)
    assert all(tensor.isfinite().all() for tensor in state(tmp_path / "run", 1).values())
    assert all(map(math.isfinite, metric(tmp_path / "run", "loss").values()))


@pytest.mark.parametrize("name", stock.TRAINABLE)
def test_full_training_writes_the_average_as_a_diffusers_folder(train, models, name):
    run = train(name, full=True, lr=1e-3, save_every=1, ema=0.15)
    pipeline = stock.load(run / "model")
    start, first, second = stock.denoiser(stock.load(models(name))).state_dict(), state(run, 1), state(run, 2)
    # The decay is min(ema, step / (step + 9)).
    average = {key: 0.15 * (0.1 * start[key] + 0.9 * first[key]) + 0.85 * second[key] for key in start}
    torch.testing.assert_close(dict(stock.denoiser(pipeline).state_dict()), average, rtol=0, atol=1e-6)
    assert stock.psnr(ours(run), stock.draw(pipeline, "a red fox")) >= PARITY_DB
    assert stock.psnr(ours(run), ours(models(name))) < 45


def test_a_distilled_model_says_what_to_train_on(train, capsys):
    train("klein-distilled", steps=1)
    assert "Train on the base model" in capsys.readouterr().err


def test_a_run_inside_its_source_is_not_read_as_pictures(photos, models):
    for steps in (1, 2):
        settings = QUIET | {"steps": steps, "preview_every": 1, "preview_steps": 1, "trigger": "ohwx"}
        summary = latentsmith.train(photos, models("sd15"), photos / "run", **settings)
        assert (summary["cache"]["samples"], summary["cache"]["skipped"]) == (4, [])


def test_settings_from_a_file_under_flags(photos, models, tmp_path, cli):
    text = (
        f"source = 'photos'\r\nmodel = '{models('sd15')}'\r\nout = 'run'\r\nsteps = 9\r\nLR = 2e-4\r\nsquare = true\r\n"
    )
    write_files(tmp_path, {"job.toml": f"{text}preview-every = 0\ntrigger = 'café'".encode("utf-8-sig")})
    assert cli("train", "--config", tmp_path / "job.toml", "--steps", 1, "--no-square").code == 0
    recorded = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert [recorded[key] for key in ("steps", "lr", "square", "trigger", "source")] == [
        1,
        2e-4,
        False,
        "café",
        str(photos),
    ]
    again = cli("train", "--config", tmp_path / "run/config.toml", "--out", tmp_path / "run", "--steps", 2, "--json")
    assert (again.json["resumed_from"], again.json["steps"]) == (1, 2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("rnak = 4", r"Unknown setting 'rnak' in .*job.toml. Did you mean 'rank'"),
        ("[train]\nrank = 4", r"Unknown section \[train\]"),
        ("rank = 0", "rank = 0 in .*greater than 0"),
        ("lr = nan", "finite"),
        ("lr_schedule = 'cos'", "'cosine'"),
        ('store = "C:\\cache"', "single quotes"),
        ("save_every = 1\nsave-every = 2", "twice"),
    ],
)
def test_bad_settings_are_refused_by_name(tmp_path, text, words):
    write_files(tmp_path, {"job.toml": text})
    with pytest.raises(LatentsmithError, match=words):
        latentsmith.train("photos", "sd15", tmp_path / "run", config=tmp_path / "job.toml")
    assert not (tmp_path / "run").exists()
