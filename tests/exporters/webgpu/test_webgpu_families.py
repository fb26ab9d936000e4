"""Every family's export, on a plain static host, generates in Chromium what stock diffusers does."""

import pytest
from PIL import Image, ImageOps
from support import stock, webgpu
from support.loras import LORAS, with_loras
from support.pictures import blotches, image_from, redraw
from support.single_files import saved

import latentsmith

pytestmark = pytest.mark.browser
PROMPT, NEGATIVE = "a red fox, café 東京 🦊!", "in the rain"
PASS_DB = 50
# Between them: every sampler, both kinds of guidance and none, noise between steps, and sides that are not whole
# multiples of the UNet's stride.
CASES = {
    "sd15": ((72, 56), [("euler", NEGATIVE), ("dpmpp-2m", ""), ("ddim", ""), ("euler-a", "")]),
    "lcm": ((64, 64), [("lcm", "")]),
    "sdxl": ((64, 64), [("euler", ""), ("euler", NEGATIVE)]),
    "flux1-dev": ((64, 96), [("euler", ""), ("lcm", "")]),
    "klein": ((96, 64), [("lcm", NEGATIVE)]),
}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    with webgpu.chromium() as browser, webgpu.static_host(folder) as url:
        page = browser.new_page()
        page.add_init_script(webgpu.ONE_DEVICE)
        page.goto(url)
        yield folder, page


@pytest.mark.parametrize("name", CASES)
def test_the_image_is_diffusers_with_a_lora(models, host, tmp_path, name):
    (size, runs), (folder, page) = CASES[name], host
    loras = [(saved(LORAS[name], tmp_path / "lora.safetensors"), 0.8)] if name in LORAS else []
    latentsmith.export(models(name), to="webgpu", out=folder / name, lora=loras, size=size, no_verify=True)
    webgpu.load_beside(page, f"./{name}", variant="register")
    for sampler, negative in runs:
        pipeline = with_loras(models(name), *loras) if loras else stock.load(models(name))
        pipeline.scheduler = stock.load(models(name), sampler).scheduler
        settings = {"steps": 3, "guidance": 3.0, "seed": 7}
        wanted = stock.draw(pipeline, PROMPT, size=size, negative=negative, **settings)
        found = webgpu.generate(page, prompt=PROMPT, negative=negative, sampler=sampler, **settings)
        assert stock.psnr(found, wanted) >= PASS_DB, sampler
    # Random models barely react to their text, so the mark is shown to be tight enough to notice it.
    assert stock.psnr(found, stock.draw(pipeline, "a hen", size=size, negative=negative, **settings)) < PASS_DB

    # Half of 3 steps is one for a UNet and two for FLUX. klein's pipeline has the picture as a reference too.
    picture, (sampler, _) = blotches((150, 90)), runs[-1] if name == "sd15" else runs[0]
    sampler, given = ("euler", {"references": [picture]}) if name == "klein" else (sampler, {})
    pipeline.scheduler, settings["strength"] = stock.load(models(name), sampler).scheduler, 0.5
    found = image_from(page, prompt=PROMPT, sampler=sampler, initImage=picture, **given, **settings)
    fitted = ImageOps.fit(picture, size, Image.Resampling.LANCZOS)
    wanted, other = (redraw(pipeline, PROMPT, each, **settings) for each in (fitted, picture.resize(size)))
    assert stock.psnr(found, wanted) >= PASS_DB > stock.psnr(found, other)
