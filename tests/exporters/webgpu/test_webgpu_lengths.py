"""Models whose text varies in length: one program of fixed shapes draws what stock diffusers does for any prompt."""

import shutil
from functools import cache, partial
from unittest.mock import patch

import diffusers
import pytest
import torch
from support import stock, webgpu
from support.pictures import blotches, image_from
from support.runs import ours

import latentsmith
from latentsmith.encoders import unpadded
from latentsmith.encoders.base import TEXT_MASK
from latentsmith.exporters.common.capture import capture, denoiser_stage
from latentsmith.exporters.webgpu import networks
from latentsmith.exporters.webgpu.compiler.program import compile_graph
from latentsmith.exporters.webgpu.manifest import BINDING_BYTES
from latentsmith.exporters.webgpu.sampler import step_inputs
from latentsmith.exporters.webgpu.weights import WeightBanks
from latentsmith.models.registry import open_model
from latentsmith.weights.loader import stock_meta_model

PASS_DB, SIZE = 50, (96, 64)  # Z-Image fills these 24 tokens up to 32.
SETTINGS = {"steps": 3, "guidance": 3.0, "seed": 7}
MULTIPLES = {"z-image-turbo": 32, "flux3-distilled": 80}
ROWS, AROUND = 160, 17  # The tokens that these exports read, to spare the emulator, and those of both templates.
# Those of the tokenizer, the noise, the text encoder and the denoiser.
FIRST_CHECKS = """async (options) => {
  const [checks, stop] = [[], new AbortController()];
  const onCheck = (check) => checks.push(check) === 4 && stop.abort();
  await model.test({ ...options, onCheck, signal: stop.signal }).catch((e) => { if (!stop.signal.aborted) throw e; });
  return checks;
}"""


def prompt_of(tokens):
    """With its template. The tiny tokenizers merge none of these letters."""
    return ("a shy fox sleeps, 35mm, dusk. " * 20)[: tokens - AROUND]


def export(model, out, **options):
    with patch.object(unpadded, "PLANNED_ROWS", ROWS):
        return latentsmith.export(model, to="webgpu", out=out, size=SIZE, no_verify=True, **options)


@pytest.fixture(scope="module")
def sources(models, tmp_path_factory):
    """Z-Image's feed-forward layers give more than float16 holds, as the released ones may. A norm follows them."""

    def louden(weights):
        return weights | {name: 1e4 * each for name, each in weights.items() if ".w2." in name or ".w3." in name}

    loud = stock.copy(models("z-image-turbo"), tmp_path_factory.mktemp("loud") / "z-image-turbo")
    stock.edit_weights(loud / "transformer", louden)
    return {"z-image-turbo": loud, "flux3-distilled": models("flux3-distilled")}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    with webgpu.chromium() as browser, webgpu.static_host(folder) as url:
        page = browser.new_page()
        page.add_init_script(webgpu.ONE_DEVICE)
        page.goto(url)
        yield folder, page


@pytest.fixture(scope="module")
def exported(sources, host):
    """A function from a model's name to the page, once that has loaded its export."""
    (folder, page), once = host, cache(export)

    def load(name, **options):
        once(sources[name], folder / name)
        webgpu.load_beside(page, f"./{name}", variant="register", **options)
        return page

    return load


@pytest.mark.browser
@pytest.mark.parametrize("name", MULTIPLES)
def test_the_image_is_diffusers_at_every_padded_length(sources, exported, name):
    """Z-Image's two passes are one batch, with a length for each. The longest prompt is cut."""
    page, pipeline = exported(name), stock.load(sources[name])
    with patch.object(type(pipeline), "__call__", partial(pipeline.__call__, max_sequence_length=ROWS)):
        for tokens in (MULTIPLES[name], MULTIPLES[name] + 1, ROWS + 20):
            prompt = prompt_of(tokens)
            counted = page.evaluate("(prompt) => model.countTokens(prompt)", prompt)
            assert counted == {"tokens": tokens - AROUND, "limit": ROWS - AROUND}
            found = webgpu.generate(page, prompt=prompt, negative=prompt_of(70), **SETTINGS)
            wanted = stock.draw(pipeline, prompt, size=SIZE, negative=prompt_of(70), **SETTINGS)
            assert stock.psnr(found, wanted) >= PASS_DB, tokens


@pytest.mark.browser
@pytest.mark.parametrize("name", MULTIPLES)
def test_that_comparison_fails_if_the_denoiser_drops_the_mask(sources, exported, host, name):
    page, site, settings = exported(name), host[0] / f"{name}-unmasked", SETTINGS | {"guidance": 1.0}
    shutil.copytree(host[0] / name, site)
    [size] = webgpu.manifest(site)["sizes"]
    webgpu.plant(site, size["denoiser"]["program"], TEXT_MASK, "ones")
    size["settings"]["prompt"]["ones"] = [1] * ROWS
    stock.edit_json(site / "manifest.json", sizes=[size])
    webgpu.load_beside(page, f"./{site.name}", name="unmasked", variant="register")
    wanted = stock.draw(stock.load(sources[name]), "café 🦊", size=SIZE, **settings)
    masked, unmasked = (webgpu.generate(page, each, prompt="café 🦊", **settings) for each in ("model", "unmasked"))
    assert stock.psnr(masked, wanted) >= PASS_DB > stock.psnr(unmasked, wanted)


@pytest.mark.browser
def test_z_image_starts_from_a_picture_in_the_low_memory_mode(sources, exported):
    page, picture = exported("z-image-turbo", memory=0), blotches(SIZE)
    pipeline = diffusers.ZImageImg2ImgPipeline.from_pretrained(sources["z-image-turbo"])
    options = {"num_inference_steps": 4, "guidance_scale": 2.0, "generator": torch.Generator().manual_seed(7)}
    [wanted] = pipeline(prompt_of(40), image=picture, strength=0.6, **options).images
    found = image_from(page, prompt=prompt_of(40), initImage=picture, strength=0.6, **SETTINGS | {"steps": 4})
    assert page.evaluate("model.isLowMemory") and stock.psnr(found, wanted) >= PASS_DB


@pytest.mark.browser
def test_flux3_takes_a_reference_and_a_starting_picture_in_the_low_memory_mode(models, exported):
    model, prompt = models("flux3-distilled"), prompt_of(100)
    page, picture = exported("flux3-distilled", memory=0), blotches(SIZE)
    found = image_from(page, prompt=prompt, references=[picture], **SETTINGS)
    draw = partial(stock.draw, stock.load(model), prompt, size=SIZE, **SETTINGS)
    assert stock.psnr(found, draw(references=[picture])) >= PASS_DB > stock.psnr(found, draw())
    # diffusers cannot start this model from a picture, and has no other sampler for it.
    settings = {"steps": 4, "seed": 7, "strength": 0.6, "sampler": "lcm"}
    found = image_from(page, prompt=prompt, initImage=picture, **settings)
    wanted = ours(model, prompt, size=SIZE, init_image=picture, guidance=None, **settings)
    assert page.evaluate("model.isLowMemory") and stock.psnr(found, wanted) >= PASS_DB


@pytest.mark.browser
def test_z_image_uses_float16_but_for_what_would_overflow(sources, exported, host):
    exported("z-image-turbo")
    pipeline, peaks = stock.load(sources["z-image-turbo"]), []
    pipeline.transformer.layers[0].feed_forward.register_forward_hook(lambda *given: peaks.append(given[2].max()))
    stock.draw(pipeline, "a fox", size=SIZE, **SETTINGS)
    assert min(peaks) > torch.finfo(torch.float16).max
    with webgpu.on_lavapipe(host[0] / "z-image-turbo") as page:
        webgpu.load_beside(page, ".", variant="register")
        *_, text, denoiser = page.evaluate(FIRST_CHECKS, {"precision": "float16"})
    assert [(each["precision"], each["fault"]) for each in (text, denoiser)] == [("float16", None)] * 2


@pytest.mark.browser
@pytest.mark.parametrize(("name", "bits", "mark"), [("z-image", {"bits": 4}, 30), ("flux3", {"denoiser_bits": 8}, 50)])
def test_a_quantized_export_passes_its_checks_and_stays_near_diffusers(models, host, monkeypatch, name, bits, mark):
    monkeypatch.setattr(networks, "FLOAT32_PARAMETERS", 0)  # Held in float16, as a large model is.
    (folder, page), settings = host, SETTINGS | {"guidance": 1.0}
    summary = export(models(name), folder / name, **bits)
    webgpu.load_beside(page, f"./{name}", variant="register")
    assert [each["fault"] for each in page.evaluate(FIRST_CHECKS, {})] == [None] * 4
    wanted = stock.draw(stock.load(models(name)), "a fox", size=SIZE, **settings)
    assert stock.psnr(webgpu.generate(page, prompt="a fox", **settings), wanted) >= mark
    if name == "flux3":  # The layers of references are among those that are fitted.
        layers = sum(isinstance(each, torch.nn.Linear) for each in open_model(models(name)).meta_denoiser().modules())
        assert summary["quantized"]["denoiser"]["layers"] == {"8": layers}


@pytest.mark.parametrize(
    ("name", "rows", "layers"),
    [
        ("z-image-turbo", 512, {"n_layers": 1, "n_refiner_layers": 1}),
        ("flux3-distilled", 480, {"num_layers": 1, "num_single_layers": 1}),
    ],
)
def test_the_released_widths_keep_to_the_default_limits_at_1024_px(models, tmp_path, monkeypatch, name, rows, layers):
    family, size = open_model(models(name)), (1024, 1024)
    config = family.releases[1].denoiser | layers
    denoiser = family.masked_denoiser_class(stock_meta_model(config, name))
    assert family.text.shapes["hidden"][0] == rows
    text = {"hidden": torch.zeros(1, rows, family.text_width(config)), TEXT_MASK: torch.ones(1, rows)}
    stage = denoiser_stage(family, denoiser, size, 1, text | step_inputs(family, size), int(family.takes_references))
    monkeypatch.setattr(WeightBanks, "place", lambda *_: (0, 0))
    program = compile_graph(capture(stage), WeightBanks(tmp_path))
    assert max(program["slots"]) <= BINDING_BYTES and sum(program["slots"]) < 800e6
    assert all(len(each["bindings"]) <= 8 and max(each["job"]) < 2**32 for each in program["dispatches"])
