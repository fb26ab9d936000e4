"""The frozen training adapter and the preview model, against stock diffusers with peft."""

import shutil
import sys
import tomllib

import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import plain, servers, stock
from support.fast import graphs  # noqa: F401
from support.runs import PARITY_DB, QUIET, flags, fork, metric, quick_train, same_weights, shorten_captions  # noqa: F401

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.families.flux2 import Flux2Klein
from latentsmith.training import preservation, preview_model
from latentsmith.training.training_adapter import FrozenLora

PREVIEW = {"preview_every": 2, "preview_prompt": ["a red fox"], "lr": 1e-2}
PEFT_FILE = "pytorch_lora_weights.safetensors"


@pytest.fixture(autouse=True)
def short(monkeypatch):
    shorten_captions(monkeypatch)


def write_adapter(model, folder, seed=0):
    """As diffusers saves it, with an alpha that is not its rank. It adapts a layer that we never train, too."""
    pipeline = stock.load(model)
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=3, lora_alpha=6, init_lora_weights=False, target_modules=".*(to_q|to_out.0|x_embedder)")
    pipeline.transformer.add_adapter(config)
    layers = peft.get_peft_model_state_dict(pipeline.transformer)
    pipeline.save_lora_weights(folder, layers, transformer_lora_adapter_metadata=config.to_dict())
    return folder / PEFT_FILE


@pytest.fixture(scope="module")
def adapter(models, tmp_path_factory):
    return write_adapter(models("klein"), tmp_path_factory.mktemp("adapter"))


def with_adapter(model, adapter):
    """Merged into the weights, as ai-toolkit has it."""
    pipeline = stock.load(model)
    pipeline.load_lora_weights(adapter.parent, weight_name=adapter.name)
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    return pipeline


def compare_last_step(run, pipeline, step):
    weights = plain.adapt(pipeline, step.weights)
    loss = plain.losses(pipeline, *step.batches).mean()
    loss.backward()
    assert metric(run, "loss")[max(metric(run, "loss"))] == pytest.approx(loss.item(), rel=1e-5)
    plain.assert_same_gradients(step.gradients, weights)


def drawn_by_diffusers(model, run, **options):
    pipeline = stock.load(model)
    pipeline.load_lora_weights(run, weight_name="lora.safetensors")
    embed = {"max_sequence_length": Flux2Klein.prompt_config.length, "height": 64, "width": 64}
    return pipeline(prompt="a red fox", generator=torch.Generator().manual_seed(0), **embed, **options).images[0]


def preview(run, step=2):
    with Image.open(run / f"previews/step-{step:06d}-0.png") as image:
        return image.copy()


def recorded(run):
    return tomllib.loads((run / "config.toml").read_text())


def test_it_is_on_for_steps_and_off_for_previews_and_is_not_saved(train, models, adapter, steps):
    model = models("klein-distilled")
    given = PREVIEW | {"max_grad_norm": 0, "gradient_checkpointing": True, "offload": 1, "steps": 3}
    run = train("klein-distilled", training_adapter=adapter, **given)
    compare_last_step(run, with_adapter(model, adapter), steps[-1])  # It came after a preview.
    with pytest.raises(AssertionError):
        compare_last_step(run, stock.load(model), steps[-1])
    assert stock.psnr(preview(run, 3), drawn_by_diffusers(model, run, num_inference_steps=4)) >= PARITY_DB
    for file in (run / "lora.safetensors", run / "checkpoints/step-000003/state.safetensors"):
        assert not any("x_embedder" in key or 3 in each.shape for key, each in load_file(file).items() if "lora" in key)


def test_a_preview_with_it_left_on_would_be_caught(train, models, adapter, monkeypatch):
    monkeypatch.setattr(FrozenLora, "_is_on", property(lambda _: True, lambda *_: None), raising=False)
    run = train("klein-distilled", training_adapter=adapter, **PREVIEW)
    expected = drawn_by_diffusers(models("klein-distilled"), run, num_inference_steps=4)
    assert stock.psnr(preview(run), expected) < PARITY_DB - 10


def test_a_whole_model_is_trained_with_it_and_saved_without(train, models, adapter, steps):
    run = train(training_adapter=adapter, full=True, steps=1, rank=None, ema=0, lr=1e-7, max_grad_norm=0)
    pipeline = with_adapter(models("klein"), adapter)
    pipeline.transformer.requires_grad_()
    steps[0].weights = {}  # They are the model's own.
    compare_last_step(run, pipeline, steps[0])
    saved, own = (stock.load(each, name="klein").transformer.state_dict() for each in (run / "model", models("klein")))
    torch.testing.assert_close(saved, own, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_blocks_are_compiled_once_with_it_however_often_it_is_switched(train, models, adapter, steps, graphs):  # noqa: F811
    given = PREVIEW | {"preview_every": 1, "preview_steps": 1, "max_grad_norm": 0, "gradient_checkpointing": True}
    run = train(training_adapter=adapter, compile="on", **given)
    assert graphs() == 4  # Two kinds of block, for steps and for previews.
    compare_last_step(run, with_adapter(models("klein"), adapter), steps[-1])


def test_held_out_loss_has_it_and_the_base_is_preserved_with_it(train, models, adapter, tmp_path, monkeypatch):
    """In int8, a DoRA and 16 bits at once, against float32 models that have it merged, and that lack it."""
    monkeypatch.setattr(preservation, "drift_prompts", lambda _: ["a cow"])
    with_adapter(models("klein"), adapter).save_pretrained(merged := tmp_path / "merged")
    given = {"validate_every": 1, "holdout": 1, "trigger": "ohwx", "steps": 1, "lr": 1e-7, "store": tmp_path / "store"}
    lean = {"quantize": "int8", "dtype": "bfloat16", "adapter": "dora", "preserve": True, "preserve_prompt": ["a hen"]}
    run = train(training_adapter=adapter, **given, **lean)
    latentsmith.train(tmp_path / "photos", merged, tmp_path / "other", **QUIET | given)
    runs = run, tmp_path / "other", train(out="without", **given)
    ours, expected, without = (metric(each, "validation_loss")[0] for each in runs)
    assert abs(ours - expected) < abs(without - expected) / 10
    assert metric(run, "drift")[1] < 0.02


def test_a_run_keeps_its_adapter_by_content(train, models, adapter, tmp_path):
    whole, run = train(out="whole", training_adapter=adapter), train(training_adapter=adapter, steps=1)
    with pytest.raises(LatentsmithError, match="was started with the training adapter"):
        train(training_adapter="none")
    with pytest.raises(LatentsmithError, match="its training adapter changed"):
        train(training_adapter=write_adapter(models("klein"), tmp_path / "another", seed=1))
    train(training_adapter=shutil.copy(adapter, tmp_path / "moved.safetensors"), steps=1)
    same_weights(train(), whole)
    latentsmith.train(from_run=run, out=tmp_path / "branch", steps=3, training_adapter="none")
    assert recorded(tmp_path / "branch")["training_adapter"] == "none"


@pytest.fixture
def usual(hub, adapter, monkeypatch):
    """Make it klein's usual one, on the Hub."""
    hub.models["owner/adapter"], own = adapter.parent, Flux2Klein._defaults

    def defaults(family):
        return type(found := own(family))(**vars(found) | {"training_adapter": "owner/adapter"})

    return lambda: monkeypatch.setattr(Flux2Klein, "_defaults", defaults)


def test_the_usual_one_is_told_counted_and_only_for_new_runs(train, cli, hub, usual, adapter, models, photos, tmp_path):
    earlier, command = train(out="earlier", steps=1), [photos, "--model", models("klein"), *flags(QUIET), "--json"]
    usual()
    train(out="earlier")
    assert "training_adapter" not in recorded(earlier)
    with pytest.raises(LatentsmithError, match="was started with no training adapter"):
        train(out="earlier", training_adapter=adapter)
    checked = cli("check", *command)
    assert checked.json["download"] == adapter.stat().st_size and not hub.downloaded
    assert "owner/adapter (" in checked.err and "--training-adapter none" in checked.err
    without = cli("train", *command, "--out", tmp_path / "without", "--training-adapter", "none")
    assert "usually trained with" in without.err and not hub.downloaded
    same_weights(tmp_path / "without", earlier)
    result = cli("train", *command, "--out", tmp_path / "run")
    assert hub.downloaded == [PEFT_FILE] and recorded(tmp_path / "run")["training_adapter"] == "owner/adapter"
    more = result.json["memory"]["predicted_bytes"] - without.json["memory"]["predicted_bytes"]
    assert more == sum(each.nbytes for each in load_file(adapter).values())
    hub.is_up = False
    assert cli("train", "--out", tmp_path / "run", "--steps", 3).code == 0


def test_what_cannot_serve_is_refused_before_any_work(train, models, adapter, tmp_path, loads):
    save_file(
        {"transformer.x_embedder.diff": stock.load(models("klein")).transformer.x_embedder.weight},
        tmp_path / "d.safetensors",
    )
    shutil.copy(adapter, tmp_path / "a.safetensors")
    narrow = stock.copy(models("klein"), tmp_path / "narrow")
    stock.edit_json(narrow / "transformer/config.json", num_single_layers=0)
    for settings, words in [
        ({"training_adapter": tmp_path / "gone.safetensors"}, "no file or folder here.*--training-adapter none"),
        ({"training_adapter": tmp_path}, "several files: a.safetensors"),
        ({"training_adapter": tmp_path / "d.safetensors"}, "not a plain LoRA"),
        ({"name": "sd15", "training_adapter": adapter}, "does not fit this model"),
        ({"preview_model": models("sd15")}, "and the LoRA is for flux2-klein"),
        ({"preview_model": narrow}, "no layer of the right size for single_transformer_blocks"),
        ({"preview_model": models("klein-distilled"), "full": True}, "--full trains no LoRA"),
        ({"name": "sd15", "preview_model": "distilled"}, "No distilled model is known"),
    ]:
        with pytest.raises(LatentsmithError, match=words):
            train(**PREVIEW | settings)
    assert not loads


@pytest.fixture
def sibling(models, hub, tmp_path):
    """klein's distilled sibling on the Hub, with weights that are not the base's."""
    folder = stock.copy(models("klein"), tmp_path / "sibling")
    stock.edit_json(folder / "model_index.json", is_distilled=True)
    stock.edit_weights(folder / "transformer", lambda tensors: {key: each * 1.2 for key, each in tensors.items()})
    hub.models[Flux2Klein.aliases["klein-4b-distilled"]] = folder
    return folder


@pytest.mark.parametrize("has_room", [True, False])
def test_the_sibling_draws_with_the_lora_and_changes_no_weight(train, sibling, hub, monkeypatch, capsys, has_room):
    monkeypatch.setattr(preview_model, "WORKING_VALUES", 1 if has_room else 10**12)
    given = PREVIEW | {"steps": 3, "ema": 0.9, "lr": 0.05}
    run = train(preview_model="distilled", **given)
    assert ("loaded whole" if has_room else "read from its files at every step") in capsys.readouterr().err
    assert stock.psnr(preview(run, 3), drawn_by_diffusers(sibling, run, num_inference_steps=4)) >= PARITY_DB
    assert stock.psnr(preview(run, 3), preview(run, 0)) < PARITY_DB - 10
    assert [file for file in hub.downloaded if file.endswith("safetensors")] == [
        "transformer/diffusion_pytorch_model.safetensors"
    ]
    assert "Drawn by black-forest-labs/FLUX.2-klein-4B" in (run / "report.html").read_text()
    same_weights(run, train(out="alone", **given | {"preview_every": 0}))


def test_a_single_file_is_taken_for_the_sibling_and_a_run_may_change_its_preview_model(train, sibling, hub, models):
    hub.models[Flux2Klein.aliases["klein-4b"]] = models("klein")
    latentsmith.export(sibling, to="single-file", out=(file := sibling.parent / "x.safetensors"), no_verify=True)
    train(**PREVIEW | {"preview_steps": 1})
    run = train(preview_model=file, **PREVIEW | {"steps": 3})
    assert stock.psnr(preview(run, 3), drawn_by_diffusers(sibling, run, num_inference_steps=4)) >= PARITY_DB
    assert (run / "previews/until-step-000002/step-000000-0.png").exists()


def test_check_counts_the_sibling(cli, sibling, models, photos, monkeypatch):
    monkeypatch.setattr(preview_model, "WORKING_VALUES", 10**4)
    command = ["check", photos, "--model", models("klein"), "--device", "cpu", "--json"]
    alone, both = cli(*command).json, cli(*command, "--preview-model", "distilled").json
    assert both["download"] == (sibling / "transformer/diffusion_pytorch_model.safetensors").stat().st_size
    assert both["memory"]["stages"]["previews"] - both["memory"]["stages"]["training"] > 10**8 + (
        alone["memory"]["stages"]["previews"] - alone["memory"]["stages"]["training"]
    )
    assert "--full trains no LoRA" in cli(*command, "--preview-model", "distilled", "--full").json["problems"][0]


@pytest.mark.parametrize(("base", "other"), [(*each,)[:2] for each in stock.described_families()])
def test_every_family_takes_both(train, models, tmp_path, monkeypatch, base, other):
    """The loss is that of a model into which diffusers has merged the adapter."""
    monkeypatch.setattr(preview_model, "WORKING_VALUES", 10**12)
    first = train(base, "first", training_adapter="none", steps=1, lr=0.05)
    given = PREVIEW | {"steps": 1, "lr": 0.05, "preview_steps": 3}
    run = train(base, training_adapter=first, preview_model=models(other), **given)
    merged = stock.copy(models(base), tmp_path / "merged")
    with_adapter(models(base), first / "lora.safetensors").transformer.save_pretrained(merged / "transformer")
    latentsmith.train(tmp_path / "photos", merged, tmp_path / "plain", **QUIET | {"steps": 1}, training_adapter="none")
    assert metric(first, "loss") != pytest.approx(metric(run, "loss"), rel=1e-4)
    assert metric(tmp_path / "plain", "loss") == pytest.approx(metric(run, "loss"), rel=1e-5)
    shared = stock.copy(models(other), tmp_path / other)
    for part in ("text_encoder", "vae"):  # Released siblings share them.
        shutil.copytree(models(base) / part, shared / part, dirs_exist_ok=True)
    pipeline = stock.load(shared)
    pipeline.load_lora_weights(run, weight_name="lora.safetensors")
    assert stock.psnr(preview(run, 1), stock.draw(pipeline, "a red fox", guidance=1.0)) >= PARITY_DB


def test_trained_text_encoders_go_with_the_preview_model(train, models):
    given = PREVIEW | {"text_encoder_lr": 0.05, "preview_steps": 2, "steps": 1}
    run, own = train("sd15", preview_model=models("sd15"), **given), train("sd15", "own", **given)
    assert stock.psnr(preview(run, 1), preview(own, 1)) >= PARITY_DB


@pytest.mark.slow
def test_both_serve_sliced_processes(train, models, adapter, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    both = {"training_adapter": adapter, "preview_model": models("klein-distilled"), "preview_prompt": "a red fox"}
    alone = train(**PREVIEW | both, batch_size=2)
    command = ["train", photos, "--model", models("klein"), "--out", run := tmp_path / "sliced", "--parallel=fsdp"]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*servers.free_ports(1)), "WORLD_SIZE": "2"}
    command += flags(QUIET | PREVIEW | both)
    jobs = [fork(*command, env=meeting | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    assert not [done.err for done in [job.finish() for job in jobs] if done.code]
    assert metric(run, "loss") == pytest.approx(metric(alone, "loss"), rel=1e-4)
    assert stock.psnr(preview(run), preview(alone)) >= PARITY_DB
