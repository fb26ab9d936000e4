"""What each family exports, what it refuses, and how its LoRAs are told from other families'."""

import re

import pytest
from support import stock
from support.loras import kohya
from support.runs import PARITY_DB, ours
from support.single_files import hollow, saved

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.exporters.common.source import Source
from latentsmith.lora.keys import DENOISER
from latentsmith.models.registry import FAMILIES, open_model
from latentsmith.weights.loader import stock_meta_model

COMPILED = {"webgpu": "WebGPU", "coreml": "Core ML"}
ON_THE_WEB = ("z-image", "flux3")  # webgpu/test_webgpu_lengths.py draws with these.
LACKING = [(n, to) for n in stock.described() for to in COMPILED if to != "webgpu" or not n.startswith(ON_THE_WEB)]
NEWER = [next(iter(each)) for each in stock.described_families()]
RELEASES = {release.alias: (family, release) for family in FAMILIES for release in family.releases}


@pytest.mark.parametrize(("name", "to"), LACKING)
def test_an_export_that_a_family_lacks_is_refused_by_name_before_any_work(models, name, to, tmp_path, loads):
    words = f"{open_model(models(name)).name} cannot be exported to {COMPILED[to]}"
    with pytest.raises(LatentsmithError, match=re.escape(words)):
        latentsmith.export(models(name), to=to, out=tmp_path / "out")
    assert loads == [] and list(tmp_path.iterdir()) == []


def test_every_other_family_has_both(models):
    families = [open_model(models(name)) for name in stock.FAMILIES]
    for family in families:
        for target in COMPILED.values():
            Source(family, ()).check_compilable(target)
    assert {type(each) for each in (*families, *(open_model(models(name)) for name in NEWER))} == set(FAMILIES)


@pytest.mark.parametrize(
    "alias", [alias for alias, (family, _) in RELEASES.items() if family.denoiser_folder != "unet"]
)
def test_inspect_names_the_family_of_a_released_lora_by_either_name(alias, tmp_path):
    family, release = RELEASES[alias]
    keys = family.key_map({DENOISER: lambda: stock_meta_model(release.denoiser, alias)})
    shapes = {p: s for p, s in keys.shapes(DENOISER).items() if len(s) == 2 and re.fullmatch(family.lora_targets, p)}
    fused = {
        f"diffusion_model.{name}": (sum(shapes[path][0] for path in paths), shapes[paths[0]][1])
        for name, paths in keys.stacks.items()
        if shapes.keys() >= set(paths)
    }
    for layers in ({f"transformer.{path}": shape for path, shape in shapes.items()}, fused):
        factors = {f"{name}.lora_A.weight": (4, inputs) for name, (_, inputs) in layers.items()}
        factors |= {f"{name}.lora_B.weight": (outputs, 4) for name, (outputs, _) in layers.items()}
        facts = latentsmith.inspect(hollow(factors, tmp_path / f"{next(iter(layers))}.safetensors"))
        assert facts["family"] == family.name and alias in facts["fits"]


@pytest.mark.parametrize("name", NEWER)
def test_each_file_export_draws_what_the_run_does(train, models, name, tmp_path):
    run, model = train(name, steps=1, lr=1e-2, alpha=8), models(name)
    expected = ours(run)
    assert stock.psnr(ours(model), expected) < PARITY_DB - 10
    for to, is_lora in {"kohya": True, "peft": True, "diffusers": False, "single-file": False}.items():
        out = tmp_path / (f"{to}.safetensors" if to in ("kohya", "single-file") else to)
        assert latentsmith.export(run, to=to, out=out)["verified"]
        parts = {"vae": model, "text_encoder": model} if to == "single-file" else {}
        image = ours(model, lora=out / "transformer" if to == "peft" else out) if is_lora else ours(out, **parts)
        assert stock.psnr(image, expected) >= PARITY_DB, to


def test_a_lora_of_a_part_that_the_format_has_no_names_for_is_refused(models, tmp_path):
    lora = saved(kohya(("lora_te_layers_0_self_attn_q_proj", 16, 16)), tmp_path / "text.safetensors")
    with pytest.raises(LatentsmithError, match="no names for a LoRA of the text_encoder"):
        latentsmith.export(models("krea2"), lora=lora, to="comfy", out=tmp_path / "out.safetensors")
