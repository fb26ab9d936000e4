"""What is FLUX.3 klein's own, and batches of its uneven captions. `test_contract.py` has its text, images and steps."""

import json
import sys

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_flux3_transformer_checkpoint_to_diffusers
from safetensors.torch import load_file
from support import plain, servers, stock
from support.datasets import make_image, write_files, write_photos
from support.fast import graphs  # noqa: F401
from support.runs import PARITY_DB, QUIET, flags, fork, metric, ours
from support.single_files import exported, hollow, saved
from torch.utils.data import DataLoader

import latentsmith
from latentsmith.diffusion.flow import Flow, FlowMap
from latentsmith.encoders.base import TEXT_MASK
from latentsmith.families import flux3
from latentsmith.files.state_dict import shapes_of
from latentsmith.lora.formats import read_adapters
from latentsmith.lora.keys import DENOISER
from latentsmith.models.registry import open_model
from latentsmith.training.batches import BaseBatch, split
from latentsmith.training.objective import DenoisingLoss
from latentsmith.weights.loader import read_weights

WIDTH, HUB_ID = 3072, "black-forest-labs/flux-3-image-klein-base"
LONG = "a red house by the sea at sunset, " * 3
CAPTIONS = ["a hen", LONG, "two hens", LONG * 2]  # Of 80, 160, 80 and 240 rows.


@pytest.fixture(scope="module")
def pipeline(models):
    return stock.load(models("flux3"))


def captioned(folder, captions, sizes=((64, 48),)):
    write_photos(folder, len(captions), sizes)
    write_files(folder, {f"{index}.txt": caption for index, caption in enumerate(captions)})
    return folder


def stock_loss(pipeline, batch):
    """Of each sample by itself, at uniform times."""
    total = 0
    for index, weight in enumerate(batch.weight):
        own = {name: tensor[[index]] for name, tensor in batch.conditioning.items()}
        if (mask := own.pop(TEXT_MASK, None)) is not None:
            own["hidden"] = own["hidden"][mask][None]
        if isinstance(batch, BaseBatch):
            noisy, sigma, target = batch.latents[[index]], batch.time[[index]], batch.target[[index]]
        else:
            clean, noise, sigma = batch.clean[[index]], batch.noise[[index]], batch.quantile[[index]]
            noisy, target = clean.lerp(noise, sigma), noise - clean
        total = total + weight * (pipeline.stock_model.velocity(pipeline, noisy, sigma, own) - target).square().mean()
    return total


def test_references_and_a_negative_prompt_of_another_length(models, pipeline):
    first, second = make_image(0).resize((64, 96)), make_image(1).resize((80, 64))
    theirs = stock.draw(pipeline, LONG, negative="blurry", references=[first, second])
    assert stock.psnr(ours(models("flux3"), LONG, negative="blurry", reference=[first, second]), theirs) >= PARITY_DB
    assert stock.psnr(ours(models("flux3"), LONG, negative="blurry", reference=[second, first]), theirs) < PARITY_DB


@pytest.mark.parametrize(("size", "drawn"), [(None, (70, 90)), ((64, 48), (64, 48))])
def test_a_lone_reference_is_padded_and_the_image_is_cut_back_to_it(models, pipeline, size, drawn):
    reference = make_image(0, (70, 90))
    image = ours(models("flux3"), size=size, reference=reference)
    assert image.size == drawn
    assert stock.psnr(image, stock.draw(pipeline, "a red fox", size=size, references=[reference])) >= PARITY_DB


def test_a_data_loader_takes_captions_of_different_lengths(models, tmp_path):
    cached = latentsmith.CachedDataset(captioned(tmp_path / "photos", CAPTIONS[:3]), models("flux3"), device="cpu")
    mixed, alone = DataLoader(cached, batch_size=2)
    assert [batch[TEXT_MASK].sum(1).tolist() for batch in (mixed, alone)] == [[80, 160], [80]]
    assert mixed["hidden"][mixed[TEXT_MASK]].equal(torch.cat([cached[index]["hidden"] for index in (0, 1)]))


def test_a_lora_of_the_fused_qkv_is_cut_into_its_three_layers(models, pipeline, tmp_path):
    width, name = pipeline.transformer.inner_dim, "diffusion_model.single_blocks.0.qkv"
    down, up = torch.randn(2, width), torch.randn(3 * width, 2)
    lora = saved({f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, tmp_path / "a.safetensors")
    read = read_adapters(lora, open_model(models("flux3")).lora_keys)[DENOISER]
    parts = [read[f"single_transformer_blocks.0.attn.to_{each}"] for each in "qkv"]
    torch.testing.assert_close(torch.cat([each.up @ each.down for each in parts]), up @ down)


def test_the_distilled_model_is_told_where_each_step_ends(models, monkeypatch):
    model = models("flux3-distilled")
    theirs = stock.draw(stock.load(model), "a red fox")
    assert stock.psnr(ours(model, guidance=1), theirs) >= PARITY_DB
    monkeypatch.setattr(flux3, "FlowMap", Flow)
    assert stock.psnr(ours(model, guidance=1), theirs) < PARITY_DB - 10
    steps = FlowMap(flux3.SCHEDULE).schedule("euler", 4, 16, strength=0.5).steps
    assert [step.inputs for step in steps] == [{"target_time": steps[1].time}, {"target_time": 0}]


@pytest.mark.parametrize("name", ["flux3", "flux3-distilled"])
def test_preserved_and_split_batches_have_the_loss_of_each_sample_alone(models, name, tmp_path, steps, monkeypatch):
    monkeypatch.setattr("latentsmith.training.other_prompts.FROM_USER", 2)
    monkeypatch.setattr("latentsmith.training.other_prompts.EMPTY", 0)
    source = captioned(tmp_path / "photos", CAPTIONS)
    settings = {"batch_size": 4, "steps": 3, "lr": 1e-2, "timesteps": "uniform", "max_grad_norm": 0, "ema": 0}
    settings |= {"preserve": True, "preserve_prompt": CAPTIONS[:2], "training_adapter": "none"}
    latentsmith.train(source, models(name), run := tmp_path / "run", **QUIET | settings)
    assert any(TEXT_MASK in each.conditioning for step in steps for each in step.batches if isinstance(each, BaseBatch))
    family, pipeline = open_model(models(name)), stock.load(models(name))
    loss = DenoisingLoss(family.load_denoiser(cpu := family.placement("cpu", None)), family.process, None)
    for batch in (each for step in steps for each in step.batches if isinstance(each, BaseBatch)):
        assert loss(batch, cpu.device) < 1e-9  # The base model agrees with its own record, at any length and target.
    assert [each.conditioning["hidden"].shape[1] for each in split(steps[0].batches[0])] == (
        steps[0].batches[0].conditioning[TEXT_MASK].sum(1).tolist()
    )
    if name == "flux3":
        weights = plain.adapt(pipeline, steps[2].weights)
        (total := sum(stock_loss(pipeline, batch) for batch in steps[2].batches)).backward()
        assert metric(run, "loss")[3] == pytest.approx(total.item(), rel=1e-5)
        plain.assert_same_gradients(steps[2].gradients, weights)


@pytest.mark.parametrize("name", ["flux3", "flux3-distilled"])
def test_a_full_step_with_references_matches(models, name, tmp_path, steps):
    source, controls = captioned(tmp_path / "photos", CAPTIONS[:2]), write_photos(tmp_path / "before", 2, [(64, 80)])
    settings = {"full": True, "steps": 1, "batch_size": 2, "timesteps": "uniform", "max_grad_norm": 0, "ema": 0}
    settings |= {key: value for key, value in QUIET.items() if key not in ("rank", "steps")}
    latentsmith.train(source, models(name), tmp_path / "run", references=controls, training_adapter="none", **settings)
    pipeline, [batch] = stock.load(models(name)), steps[0].batches
    weights = plain.adapt(pipeline, steps[0].weights)
    stock_loss(pipeline, batch).backward()
    assert {"reference_0", TEXT_MASK} <= batch.conditioning.keys()
    plain.assert_same_gradients(steps[0].gradients, weights)


@pytest.mark.slow
def test_its_blocks_compile_once_whatever_the_lengths(models, tmp_path, steps, graphs):  # noqa: F811
    source = captioned(tmp_path / "photos", [CAPTIONS[0], CAPTIONS[1], CAPTIONS[3]], [(64, 64), (96, 48), (48, 80)])
    settings = {"compile": "on", "steps": 3, "lr": 1e-2, "timesteps": "uniform", "max_grad_norm": 0}
    settings |= {"gradient_checkpointing": True, "offload": 1}
    assert latentsmith.train(source, models("flux3"), tmp_path / "run", **QUIET | settings)["memory"]["compiled"]
    assert graphs() == 2
    weights = plain.adapt(pipeline := stock.load(models("flux3")), steps[2].weights)
    stock_loss(pipeline, *steps[2].batches).backward()
    plain.assert_same_gradients(steps[2].gradients, weights)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["fsdp", "ddp"])
def test_two_processes_with_unlike_numbers_of_passes_match_one(models, tmp_path, parallel):
    """One has two samples of two lengths, and the other one. Neither runs the blocks for references."""
    source = captioned(tmp_path / "photos", [CAPTIONS[0], CAPTIONS[1], CAPTIONS[3]])
    settings = {key: value for key, value in QUIET.items() if key != "rank"} | {"full": True, "steps": 3, "lr": 1e-3}
    latentsmith.train(source, models("flux3"), tmp_path / "alone", batch_size=4, **settings)
    command = ["train", source, "--model", models("flux3"), "--out", tmp_path / "run", "--batch-size=2"]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*servers.free_ports(1)), "WORLD_SIZE": "2"}
    meeting |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    given = flags(settings | {"parallel": parallel})
    jobs = [fork(*command, *given, env=meeting | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        results = [job.finish() for job in jobs]
    finally:
        for job in jobs:
            if job.is_running():
                job.kill()
    assert [each.code for each in results] == [0, 0], [each.err for each in results]
    for name in ("loss", "grad_norm"):
        assert metric(tmp_path / "run", name) == pytest.approx(metric(tmp_path / "alone", name), rel=1e-4)


def comfy_shapes(is_fused, is_distilled):
    """Those of the class in ComfyUI's comfy/ldm/flux3/model.py, at its default size."""
    block = {"attn_out": (WIDTH, WIDTH), "mlp_in": (6 * WIDTH, WIDTH), "mlp_out": (WIDTH, 3 * WIDTH)}
    block |= {"qkv": (3 * WIDTH, WIDTH)} if is_fused else {f"{name}_proj": (WIDTH, WIDTH) for name in "qkv"}
    block |= {f"norm.{name}_norm": (128,) for name in ("query", "key")}
    shapes = {"txt_in": (WIDTH, 20480), "emb_in.image": (WIDTH, 128), "emb_in.image_cond": (WIDTH, 128)}
    shapes |= {"final_layer.image.linear": (128, WIDTH), "final_layer.image.adaLN_modulation.1": (2 * WIDTH, WIDTH)}
    for name in ["time_in", "ref_time_in"][: 1 + is_distilled]:
        shapes |= {f"{name}.in_layer": (WIDTH, 256), f"{name}.out_layer": (WIDTH, WIDTH)}
    for mode in ("image", "image_cond", "txt"):
        shapes |= {f"{stage}_stream_modulations.{mode}.lin": (3 * WIDTH, WIDTH) for stage in ("early", "single")}
    early = ("content_mode_blocks.image", "content_mode_blocks.image_cond", "txt_mode_blocks")
    for blocks, count in (dict.fromkeys(early, 5) | {"single_blocks": 28}).items():
        shapes |= {f"{blocks}.{index}.{name}": shape for index in range(count) for name, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


@pytest.mark.parametrize(("is_fused", "is_distilled"), [(False, False), (True, True)])
def test_comfyuis_file_is_known_at_released_size_with_no_hub(tmp_path, hub, is_fused, is_distilled):
    hub.is_up = False
    shapes = comfy_shapes(is_fused, is_distilled) | {"repa_projectors.image.0.weight": (8, WIDTH)}
    family = open_model(hollow(shapes, tmp_path / "a.safetensors"))
    with torch.device("meta"):
        theirs = diffusers.Flux3Transformer2DModel(flow_map=is_distilled)
    assert shapes_of(read_weights(family.denoiser_files)) == shapes_of(theirs.state_dict())
    assert family.pipeline_config["_class_name"] == f"Flux3{'Distilled' * is_distilled}ModularPipeline"
    assert (family.is_distilled, family.scheduler_config["shift"]) == (is_distilled, 6.93)
    assert {f"{name}.weight" for name in family.lora_keys.stacks} == comfy_shapes(False, is_distilled).keys()
    names = {  # ai-toolkit's, SimpleTuner's, and kohya's way.
        "diffusion_model.content_mode_blocks.image_cond.4.q_proj": "mode_blocks.image_cond.4.attn.to_q",
        "transformer.txt_mode_blocks.0.attn.to_out.0": "txt_mode_blocks.0.attn.to_out.0",
        "lora_unet_single_blocks_27_v_proj": "single_transformer_blocks.27.attn.to_v",
    }
    factors = {"lora_A.weight": torch.ones(1, WIDTH), "lora_B.weight": torch.ones(WIDTH, 1)}
    lora = saved({f"{name}.{end}": each for name in names for end, each in factors.items()}, tmp_path / "b.safetensors")
    assert read_adapters(lora, family.lora_keys)[DENOISER].keys() == set(names.values())


def test_comfyuis_three_files_draw_what_the_folder_does(models, pipeline, tmp_path, hub):
    model = hub.models[HUB_ID] = models("flux3")
    tensors = dict(load_file(exported(model, tmp_path / "ours.safetensors")))
    converted = convert_flux3_transformer_checkpoint_to_diffusers(dict(tensors))
    torch.testing.assert_close(converted, dict(pipeline.transformer.state_dict()), rtol=0, atol=0)
    for key in [key for key in tensors if "q_proj" in key]:
        parts = [tensors.pop(key.replace("q_proj", f"{name}_proj")) for name in "qkv"]
        tensors[key.replace("q_proj", "qkv")] = torch.cat(parts)
    tensors["single_blocks.0.comfy_attention.config"] = torch.zeros(35, dtype=torch.uint8)  # As its int8 files have.
    comfy = tmp_path / "models"
    for kind in ("diffusion_models", "text_encoders", "vae"):
        (comfy / kind).mkdir(parents=True)
    saved(tensors, comfy / "diffusion_models/klein.safetensors")
    saved(load_file(model / "text_encoder/model.safetensors"), comfy / "text_encoders/qwen3vl_4b.safetensors")
    saved(load_file(model / "vae/diffusion_pytorch_model.safetensors"), comfy / "vae/flux2-vae.safetensors")
    assert stock.psnr(ours("klein.safetensors", models_dir=comfy), stock.draw(pipeline, "a red fox")) >= PARITY_DB
    assert not [file for file in hub.downloaded if file.endswith(".safetensors")]


def test_its_repository_is_read_by_its_modular_index_and_again_offline(models, pipeline, tmp_path, hub, capsys):
    """The release also has Black Forest Labs' own files at its top, and names a prompt upsampler elsewhere."""
    model = hub.models[HUB_ID] = stock.copy(models("flux3"), tmp_path / "repo")
    write_files(model, {"config.json": json.dumps({"dit": {}}), "model.safetensors": "never read"})
    upsampler = ["transformers", "Qwen3_5ForConditionalGeneration", {"subfolder": ""}]
    stock.edit_json(model / "modular_model_index.json", prompt_upsampler=upsampler)
    image = ours("flux3-klein")
    assert stock.psnr(image, stock.draw(pipeline, "a red fox")) >= PARITY_DB
    told = capsys.readouterr().err
    assert "Kommunity" in told and "prompt_upsampler is not used" in told and "model.safetensors" not in hub.downloaded
    hub.is_up = False
    assert ours("flux3-klein").tobytes() == image.tobytes()
