"""What is Qwen-Image 2.1's own: references, alpha and ComfyUI's files. `test_contract.py` has the rest."""

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_qwen_image21_transformer_checkpoint_to_diffusers
from PIL import Image, ImageOps
from safetensors.torch import load_file
from support import plain, stock
from support.datasets import make_image, write_files, write_photos
from support.fast import gradient_error, graphs  # noqa: F401
from support.runs import PARITY_DB, QUIET, metric, ours
from support.single_files import exported, hollow, saved

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.encoders import vision_language
from latentsmith.families import qwen_image21
from latentsmith.files.state_dict import shapes_of
from latentsmith.lora.formats import read_adapters
from latentsmith.lora.keys import DENOISER
from latentsmith.models.registry import open_model
from latentsmith.precompute.job import CacheJob
from latentsmith.store import garbage
from latentsmith.training.config.settings import TrainSettings
from latentsmith.training.scoring.image_losses import measure_images
from latentsmith.training.training_adapter import choose_adapter
from latentsmith.weights.loader import read_weights

NAME, WIDTH = "qwen-image-2.1", 4096
CAPTIONS = ["make it red", "put it by the sea at sunset"]


def see_through(seed, size):
    image = make_image(seed, size)
    image.putalpha(make_image(seed + 100, size).convert("L").point(lambda level: 4 * level - 380))
    return image


@pytest.fixture(scope="module")
def model(models):
    return models(NAME)


@pytest.fixture(scope="module")
def pipeline(model):
    return stock.load(model)


@pytest.fixture
def edits(tmp_path):
    """Two pairs of the size that they are trained at. The references are partly transparent."""
    source = write_photos(tmp_path / "after", 2, [(64, 64)])
    write_files(source, {f"{index}.txt": caption for index, caption in enumerate(CAPTIONS)})
    (before := tmp_path / "before").mkdir()
    for index in range(2):
        see_through(10 + index, (64, 64)).save(before / f"{index}.png")
    return source, {"references": [before], "store": tmp_path / "store", "device": "cpu"}


REFERENCES = [see_through(1, (70, 150)), make_image(2, (333, 150))]


@pytest.mark.parametrize("options", [{"size": None}, {"size": (128, 64), "negative": "blurry"}])
def test_references_are_resized_seen_and_drawn_from_as_in_diffusers(model, pipeline, options):
    image = ours(model, reference=REFERENCES, **options)
    assert (image.mode, image.size) == ("RGBA", options["size"] or (96, 32))
    assert stock.psnr(image, stock.draw(pipeline, "a red fox", references=REFERENCES, **options)) >= PARITY_DB


@pytest.mark.parametrize("fault", ["pixels", "causal"])
def test_that_comparison_catches_a_blind_text_encoder_and_full_attention(model, pipeline, monkeypatch, fault):
    expected, attend = stock.draw(pipeline, "a red fox", references=REFERENCES), qwen_image21._attend
    if fault == "pixels":
        monkeypatch.setattr(vision_language, "_over_white", lambda image: Image.new("RGB", image.size))
    else:

        def all_to_all(attention, hidden, rotary_emb, **_):
            return attend(attention, hidden, rotary_emb, [hidden[0, :0], hidden[0]])

        monkeypatch.setattr(qwen_image21, "_attend", all_to_all)
    assert stock.psnr(ours(model, reference=REFERENCES), expected) < PARITY_DB


def test_a_pipeline_encodes_the_same_prompt_again_for_other_references(model):
    with latentsmith.Pipeline(model, device="cpu", steps=1) as kept:
        kept.sample("a red fox", reference=make_image(1))
        second = kept.sample("a red fox", reference=make_image(2))
    assert second.tobytes() == ours(model, reference=make_image(2), steps=1, guidance=1.0).tobytes()


def test_a_captions_entry_follows_its_references(model, edits):
    source, options = edits

    def encoded(**more):
        return latentsmith.cache(source, model, **options | more)["text"]["encoded"]

    assert encoded() == 4  # Each caption, and the empty one, with each sample's reference.
    (before := options["references"][0] / "0.png").rename(before.with_suffix(".PNG"))
    assert encoded() == 0
    assert encoded(flip=True) == encoded(resolution=96) == 4
    make_image(50).save(before.with_suffix(".PNG"))
    assert encoded() == 2
    (source / "1.txt").write_text("make it blue")
    assert encoded() == 1
    assert encoded(references=None) == 2
    assert latentsmith.embed(source, model, store=options["store"], device="cpu").summary["text"]["encoded"] == 0


def test_a_step_with_flips_variants_and_dropout_is_what_diffusers_makes_of_the_files(model, edits, steps, tmp_path):
    (source, options), described, pipeline = edits, stock.described()[NAME], stock.load(model)
    write_files(source, {"0.txt": f"{CAPTIONS[0]}\nredden"})
    settings = {"batch_size": 2, "accumulate": 4, "flip": True, "caption_dropout": 0.3, "caption_variants": True}
    settings |= {"alpha": 8, "lr": 1e-2, "timesteps": "uniform", "max_grad_norm": 1e6}
    latentsmith.train(source, model, tmp_path / "run", **QUIET | options | settings)

    with torch.no_grad():
        views = [
            (described.latents(pipeline, turn(Image.open(source / f"{n}.png")))["mean"], texts, turn(Image.open(file)))
            for n, texts in enumerate([["", CAPTIONS[0], "redden"], ["", CAPTIONS[1]]])
            for file in [options["references"][0] / f"{n}.png"]
            for turn in (Image.Image.copy, ImageOps.mirror)
        ]
    weights, losses, met = plain.adapt(pipeline, steps[-1].weights, alpha=8), [], set()
    for batch, index in [(batch, index) for batch in steps[-1].batches for index in range(2)]:
        clean, noise, sigma = batch.clean[[index]], batch.noise[[index]], batch.quantile[[index]]
        [(number, (_, texts, reference))] = [each for each in enumerate(views) if each[1][0].allclose(clean, atol=1e-4)]
        rows = int(batch.conditioning["hidden"][index].any(1).sum())
        with torch.no_grad():
            read = {text: pipeline.encode_prompt(text, [reference]) for text in texts}
            [(text, (hidden, _, slots))] = [each for each in read.items() if (~each[1][2]).sum() == rows]
            told = {"hidden": hidden, "slots": slots, "reference_0": described.latents(pipeline, reference)["mean"]}
        torch.testing.assert_close(batch.conditioning["hidden"][index, :rows], hidden[~slots], rtol=0, atol=1e-4)
        losses.append(
            (described.velocity(pipeline, clean.lerp(noise, sigma), sigma, told) - noise + clean).square().mean()
        )
        met |= {number % 2, text}
    assert met == {0, 1, "", "redden", *CAPTIONS}
    (loss := torch.stack(losses).mean()).backward()
    assert metric(tmp_path / "run", "loss")[2] == pytest.approx(loss.item(), rel=1e-5)
    plain.assert_same_gradients(steps[-1].gradients, weights)


@pytest.mark.parametrize("given", ["nothing", "reference", "prompt and reference"])
def test_previews_see_their_references(model, pipeline, edits, tmp_path, loads, given):
    (source, options), other = edits, see_through(30, (100, 100))
    other.save(tmp_path / "other.png")
    settings = QUIET | options | {"steps": 1, "preview_every": 1, "preview_steps": 2}
    settings |= {"preview_reference": [tmp_path / "other.png"]} if "reference" in given else {}
    settings |= {"preview_prompt": CAPTIONS[1:]} if "prompt" in given else {}
    latentsmith.train(source, model, run := tmp_path / "run", **settings)
    reference = other if "reference" in given else Image.open(options["references"][0] / "1.png")
    expected = stock.draw(pipeline, CAPTIONS[1], steps=2, guidance=1.0, references=[reference])
    seeds = [expected, stock.draw(pipeline, CAPTIONS[1], steps=2, guidance=1.0, references=[reference], seed=1)]
    previews = sorted(run.glob("previews/step-000000-*.png"))
    assert max(stock.psnr(Image.open(path), each) for path, each in zip(previews, seeds, strict=False)) >= PARITY_DB

    if "prompt" in given:
        garbage.gc(options["store"], delete=True, runs_only=True)
        loads.clear()
        latentsmith.train(source, model, run, **settings | {"steps": 2})
        assert loads and "text_encoder" not in loads


def test_an_edit_is_ranked_against_the_empty_caption_with_its_reference(model, pipeline, edits, tmp_path, monkeypatch):
    (source, options), batches = edits, []
    monkeypatch.setattr("latentsmith.training.scoring.image_losses.QUANTILES", (0.8,))

    def measure(given, _, *others):
        measure_images(given, lambda some: batches.extend(some) or 1.0, *others)

    monkeypatch.setattr("latentsmith.training.loop.measure_images", measure)
    monkeypatch.setattr("latentsmith.training.preservation.DRIFT_STEPS", 1)
    latentsmith.train(source, model, tmp_path / "run", **QUIET | options | {"steps": 1, "validate_every": 5})
    with torch.no_grad():
        hidden, _, slots = pipeline.encode_prompt("", [Image.open(options["references"][0] / "0.png")])
    torch.testing.assert_close(batches[1].conditioning["hidden"][0], hidden[~slots], rtol=0, atol=1e-4)


def test_the_base_names_a_training_adapter_and_only_turbo_takes_one_unasked(released, model, hub, capsys):
    hub.models |= dict.fromkeys(qwen_image21.QwenImage21.aliases.values(), model)
    family = open_model(released)
    assert choose_adapter(family, TrainSettings(), is_resumed=False) is None
    assert f"without --training-adapter {qwen_image21.ADAPTER}" in capsys.readouterr().err
    turbo = open_model(released, release=f"{NAME}-turbo")
    assert turbo.defaults.training_adapter == qwen_image21.TURBO_ADAPTER


def test_check_plans_an_edit_and_no_text_is_refused(model, edits, tmp_path, loads):
    source, options = edits
    assert latentsmith.check(source, model, **options)["disk"]["text"] > 0
    with pytest.raises(LatentsmithError, match="Leave out --no-text"):
        latentsmith.train(source, model, tmp_path / "run", **QUIET | options | {"no_text": True})
    assert not loads
    assert latentsmith.cache(source, model, no_text=True, **options)["latents"]["encoded"] == 4


def test_a_cached_dataset_gives_the_caption_of_its_reference(model, pipeline, edits):
    source, options = edits
    sample = latentsmith.CachedDataset(source, model, **options)[1]
    with torch.no_grad():
        hidden, _, slots = pipeline.encode_prompt(CAPTIONS[1], [Image.open(options["references"][0] / "1.png")])
    torch.testing.assert_close(sample["hidden"], hidden[~slots], rtol=0, atol=1e-4)
    assert sample["image_places"].tolist() == [slots[0].tolist().index(True)]


@pytest.mark.parametrize("name", ["a.safetensors", "a.pkl"])
def test_a_file_of_embeddings_has_each_captions_own_rows(model, pipeline, tmp_path, name):
    summary = latentsmith.embed(CAPTIONS, model, out=tmp_path / name, device="cpu").summary
    with torch.no_grad():
        expected = {caption: {"hidden": pipeline.encode_prompt(caption)[0][0]} for caption in CAPTIONS}
    written = dict(latentsmith.read_embeddings(tmp_path / name))
    torch.testing.assert_close(written, expected, rtol=0.01, atol=1e-4, check_dtype=False)
    assert summary["shapes"] == {"hidden": expected[CAPTIONS[1]]["hidden"].shape}


def test_a_reference_that_changes_before_its_caption_is_encoded_is_named(model, edits, monkeypatch):
    (source, options), encode = edits, CacheJob._encode_captions
    file = options["references"][0] / "0.png"
    monkeypatch.setattr(CacheJob, "_encode_captions", lambda job: make_image(50).save(file) or encode(job))
    with pytest.raises(LatentsmithError, match=r"0\.png.*changed"):
        latentsmith.cache(source, model, **options)


def test_a_training_image_keeps_its_alpha_and_a_mask_does_not(model, pipeline, tmp_path):
    source, image = write_photos(tmp_path / "photos", 1), see_through(3, (64, 64))
    image.save(source / "0.png")
    (tmp_path / "masks").mkdir()
    Image.new("RGBA", (64, 64)).save(tmp_path / "masks/0.png")
    sample = latentsmith.CachedDataset(source, model, masks=tmp_path / "masks", device="cpu")[0]
    with torch.no_grad():
        kept, lost = (
            stock.described()[NAME].latents(pipeline, each)["mean"][0] for each in (image, image.convert("RGB"))
        )
    assert sample["latents"].allclose(kept, atol=1e-4) and not sample["latents"].allclose(lost, atol=1e-4)
    assert sample["mask"].min() == 1


def test_a_png_keeps_the_alpha_and_a_jpeg_or_grid_is_on_white(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("latentsmith.sampling.generation.to_image", lambda _: Image.new("RGBA", (64, 64), (9, 9, 9, 0)))
    ours(model, steps=2, out=tmp_path / "a.jpg")
    assert Image.open(tmp_path / "a.jpg").getpixel((5, 5)) == (255, 255, 255)
    assert "partly transparent" in capsys.readouterr().err
    grid = ours(model, steps=2, seed=[1, 2], out=tmp_path / "grid")
    assert Image.open(tmp_path / "grid/001.png").getpixel((5, 5)) == (9, 9, 9, 0)
    assert not (np.asarray(grid) == 9).all(-1).any()


def test_turbo_follows_its_own_levels_for_any_number_of_steps(models, tmp_path):
    turbo = stock.copy(models(f"{NAME}-turbo"), tmp_path / "turbo")
    stock.edit_json(turbo / "model_index.json", sample_sigmas=[1.0, 0.9, 0.8, 0.4])
    family = open_model(turbo)
    times = {steps: [step.time for step in family.process.schedule("euler", steps, 16).steps] for steps in (2, 8)}
    assert times == {2: pytest.approx([1, 0.8]), 8: pytest.approx([1, 0.95, 0.9, 0.85, 0.8, 0.6, 0.4, 0.2])}
    assert (family.defaults.steps, family.defaults.guided) == (4, "never")
    for wrong in ([], [0.5, 0.9], [1.0, 0.0], "fast", [2.0]):
        stock.edit_json(turbo / "model_index.json", sample_sigmas=wrong)
        with pytest.raises(LatentsmithError, match="sample_sigmas must be"):
            ours(turbo)


def comfy_shapes():
    """Those of the modules in ComfyUI's comfy/ldm/qwen_image21/model.py, at its default sizes."""
    square = (WIDTH, WIDTH)
    block = {f"attn.to_{name}": square for name in ("q", "k", "v", "out.0")} | {f"attn.norm_{n}": (128,) for n in "qk"}
    block |= {"img_mlp.gate_up": (6 * WIDTH, WIDTH), "img_mlp.out": (WIDTH, 3 * WIDTH)}
    top = {"txt_in.text_norm": (WIDTH,), "txt_in.in_layer": square, "txt_in.out_layer": square, "img_in": (WIDTH, 64)}
    top |= {"modulation.1": (4 * WIDTH, WIDTH), "norm_out.linear": square, "proj_out": (64, WIDTH)}
    top |= {f"time_text_embed.timestep_embedder.linear_{n}": (WIDTH, inputs) for n, inputs in ((1, 256), (2, WIDTH))}
    top |= {f"transformer_blocks.{index}.{name}": shape for index in range(32) for name, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in top.items()}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return hollow(comfy_shapes(), tmp_path_factory.mktemp("hollow") / "qwen_image_2.1_bf16.safetensors")


def test_comfyuis_file_is_known_at_released_size_with_no_hub(released, hub, tmp_path):
    hub.is_up = False
    family = open_model(released)
    with torch.device("meta"):
        theirs = diffusers.QwenImage21Transformer2DModel()
    assert shapes_of(read_weights(family.denoiser_files)) == shapes_of(theirs.state_dict())
    assert family.empty_denoiser().pos_embed.axes_dim == theirs.pos_embed.axes_dim
    unfused = open_model(hollow(shapes_of(theirs.state_dict()), tmp_path / "unfused.safetensors"))
    assert unfused.denoiser_files.config == family.denoiser_files.config


@pytest.mark.parametrize(
    ("name", "rows", "modules"),
    [
        ("diffusion_model.transformer_blocks.31.img_mlp.gate_up", 6 * WIDTH, ["gate_layer", "proj"]),  # ai-toolkit
        ("lora_unet_transformer_blocks_31_img_mlp_gate_layer", 3 * WIDTH, ["gate_layer"]),  # musubi-tuner
        ("transformer.transformer_blocks.31.img_mlp.proj", 3 * WIDTH, ["proj"]),
    ],
)
def test_other_trainers_loras_are_read(released, tmp_path, name, rows, modules):
    tensors = {f"{name}.lora_A.weight": torch.ones(1, WIDTH), f"{name}.lora_B.weight": torch.ones(rows, 1)}
    adapters = read_adapters(saved(tensors, tmp_path / "lora.safetensors"), open_model(released).lora_keys)
    assert list(adapters[DENOISER]) == [f"transformer_blocks.31.img_mlp.{each}" for each in modules]


def test_an_exported_lora_has_only_names_that_comfyui_maps(model, tmp_path):
    """comfy/lora.py has the halves of `gate_up` under `transformer.`, and the whole under `diffusion_model.`."""
    halves, whole = (
        "transformer.transformer_blocks.0.img_mlp.proj",
        "diffusion_model.transformer_blocks.1.img_mlp.gate_up",
    )
    tensors = {f"{halves}.lora_A.weight": torch.randn(2, 32), f"{halves}.lora_B.weight": torch.randn(96, 2)}
    tensors |= {f"{whole}.lokr_w1": torch.randn(3, 4), f"{whole}.lokr_w2": torch.randn(64, 8)}
    lora, out = saved(tensors, tmp_path / "in.safetensors"), tmp_path / "out.safetensors"
    latentsmith.export(model, lora=[lora], to="comfy", out=out)
    assert {key.partition(".lo")[0].removesuffix(".alpha") for key in load_file(out)} == {halves, whole}


def test_its_three_files_draw_what_its_folder_does(model, pipeline, tmp_path, hub):
    hub.models["Qwen/Qwen-Image-2.1"] = model
    tensors = load_file(exported(model, tmp_path / "ours.safetensors"))
    converted = convert_qwen_image21_transformer_checkpoint_to_diffusers(dict(tensors))
    assert "transformer_blocks.0.img_mlp.gate_up.weight" in tensors
    torch.testing.assert_close(converted, dict(pipeline.transformer.state_dict()), rtol=0, atol=0)

    text = {key.replace("language_model.", ""): each for key, each in pipeline.text_encoder.state_dict().items()}
    comfy = tmp_path / "models"
    for kind in ("diffusion_models", "text_encoders", "vae"):
        (comfy / kind).mkdir(parents=True)
    saved(tensors, comfy / "diffusion_models/q.safetensors")
    saved(text, comfy / "text_encoders/qwen3vl_8b_bf16.safetensors")
    saved(pipeline.vae.state_dict(), comfy / "vae/qwen_image_2.1_vae_bf16.safetensors")
    image = ours("q.safetensors", models_dir=comfy, reference=REFERENCES)
    assert stock.psnr(image, stock.draw(pipeline, "a red fox", references=REFERENCES)) >= PARITY_DB
    assert not [file for file in hub.downloaded if file.endswith(".safetensors")]


@pytest.mark.parametrize("target", ["coreml", "webgpu"])
def test_an_export_that_it_lacks_is_refused_before_any_work(model, tmp_path, loads, target):
    with pytest.raises(LatentsmithError, match=f"{NAME} cannot be exported"):
        latentsmith.export(model, to=target, out=tmp_path / "out")
    assert (loads, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.slow
def test_one_compiled_block_serves_every_caption_and_size(model, edits, tmp_path, steps, graphs):  # noqa: F811
    source, options = edits
    make_image(0, (128, 64)).save(source / "0.png")
    for mode in ("on", "off"):
        settings = QUIET | options | {"resolution": 128, "lr": 1e-2, "compile": mode, "gradient_checkpointing": True}
        latentsmith.train(source, model, tmp_path / mode, **settings)
    assert len({step.batches[0].clean.shape for step in steps}) == 2 and graphs() == 1
    assert metric(tmp_path / "on", "loss") == pytest.approx(metric(tmp_path / "off", "loss"), rel=1e-4)
    assert gradient_error(steps[1].gradients, steps[3].gradients) < 1e-3
