"""Pictures given to an export: how they are fitted, which steps they leave, and how many references it takes.

test_webgpu_families.py compares whole images with diffusers'.
"""

import json
import shutil
from itertools import product

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from support import stock, webgpu
from support.pictures import blotches, encoded, image_from, redraw
from support.runs import QUIET

import latentsmith
from latentsmith import LatentsmithError
from latentsmith.diffusion.process import SAMPLERS
from latentsmith.exporters.common.source import open_source
from latentsmith.exporters.webgpu import references, sampler
from latentsmith.models.registry import open_model
from latentsmith.sampling.init_image import shortened
from latentsmith.sampling.references import read_image
from latentsmith.sampling.request import make_request
from latentsmith.sampling.settings import ModelAndLoraSettings

pytestmark = pytest.mark.browser
SPECKLED = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 70, 3), dtype=np.uint8))
FIT = "({ picture, sizes }) => api.fitImage(picture, sizes)"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return webgpu.write_small_model(tmp_path_factory.mktemp("model") / "small")


@pytest.fixture(scope="module")
def site(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "site"
    latentsmith.export(model, to="webgpu", out=out, size=["16x16", "24x16"], no_verify=True)
    return out


@pytest.fixture(scope="module")
def page(site):
    with webgpu.chromium() as browser, webgpu.static_host(site.parent) as url:
        opened = browser.new_page()
        opened.add_init_script(webgpu.ONE_DEVICE)
        opened.goto(url)
        opened.evaluate("import('./site/latentsmith.js').then((api) => { window.api = api })")
        webgpu.load_beside(opened, "./site", variant="register")
        yield opened


def worst(found, wanted):
    assert found.size == wanted.size
    return np.abs(np.asarray(found, dtype=int) - np.asarray(wanted)).max()


def turned(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    return encoded(blotches((70, 45)), "JPEG", exif=exif, subsampling=0)


FILES = {
    "speckled": lambda: encoded(SPECKLED),
    "tall": lambda: encoded(SPECKLED.resize((33, 200))),
    "tiny": lambda: encoded(SPECKLED.resize((3, 2))),
    "in several strips": lambda: encoded(blotches((1500, 2100)), compress_level=1),
    "transparent": lambda: encoded(blotches((70, 45), mode="RGBA")),
    "on its side": lambda: turned(6),
    "mirrored": lambda: turned(7),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_fitted_as_sample_fits_it(page, tmp_path, name):
    (tmp_path / "picture").write_bytes(data := FILES[name]())
    for size in (24, 16), (40, 64):
        wanted = ImageOps.fit(read_image(tmp_path / "picture", "image"), size, Image.Resampling.LANCZOS)
        assert worst(image_from(page, FIT, picture=data, sizes="{}x{}".format(*size)), wanted) <= 2


@pytest.mark.parametrize("kind", ["bitmap", "canvas", "context.getImageData(0, 0, 70, 45)", "image"])
def test_every_kind_of_picture_at_its_own_size_is_unchanged(page, kind):
    call = f"""async ({{ file }}) => {{
      const bitmap = await createImageBitmap(file), image = new Image();
      const canvas = Object.assign(document.createElement("canvas"), {{ width: 70, height: 45 }});
      const context = canvas.getContext("2d");
      context.drawImage(bitmap, 0, 0);
      await Object.assign(image, {{ src: URL.createObjectURL(file) }}).decode();
      await api.fitImage({kind}, "8x8");  // It is still the caller's after this.
      return api.fitImage({kind}, ["45x70", "64x64", "70x45", "140x90"]);
    }}"""
    assert worst(image_from(page, call, file=SPECKLED), SPECKLED) == 0


def test_the_encoder_is_downloaded_for_the_first_picture_which_chooses_the_size(page, site, model):
    own = {part["sha256"] for bank in webgpu.manifest(site)["networks"]["image_encoder"]["banks"] for part in bank}
    asked, settings = set(), {"steps": 4, "guidance": 1, "seed": 3}
    page.on("request", lambda request: asked.add(request.url.rpartition("/")[2].removesuffix(".bin")))
    webgpu.load_beside(page, "./site", name="fresh", variant="register", cache=False)
    assert webgpu.generate(page, "fresh", prompt="a", steps=1, guidance=1).size == (16, 16)
    assert own and own.isdisjoint(asked)
    found = image_from(page, "fresh.generate", prompt="a", initImage=SPECKLED, **settings)
    fitted = ImageOps.fit(SPECKLED, (24, 16), Image.Resampling.LANCZOS)
    assert own <= asked and stock.psnr(found, redraw(stock.load(model), "a", fitted, strength=0.75, **settings)) >= 50
    assert image_from(page, "fresh.generate", prompt="a", initImage=SPECKLED, size="16x16", steps=2).size == (16, 16)


@pytest.mark.parametrize("name", ["sd15", "lcm", "klein"])
def test_a_strength_leaves_the_steps_that_it_does_in_sample(page, site, models, monkeypatch, name):
    """For every sampler, on either side of each rounding."""
    monkeypatch.setattr(sampler, "MAX_STEPS", 10)
    family, folder = open_model(models(name)), site.parent / name
    manifest = {"defaults": {}, "columns": sampler.COLUMNS, "shortening": sampler.write_shortening(folder, family)}
    size = {"schedules": sampler.write_schedules(folder, family, (64, 64))}
    cases = list(product(SAMPLERS, (1, 3, 7, 10), (0.05, 0.3, 0.58, 0.7, 1)))
    script = """async (given) => {
      const [name, manifest, size, cases] = JSON.parse(given), files = {};
      const { readSchedule } = await import("./site/runtime/schedule.js");
      const join = ([{ sha256 }]) => files[sha256] ??= fetch(`${name}/${sha256}.bin`).then((r) => r.arrayBuffer());
      const read = ([sampler, steps, strength]) =>
        readSchedule({ manifest, parts: { join } }, size, { sampler, steps, strength })
          .then((rows) => rows.map(Object.values), (error) => error.code);
      return JSON.stringify(await Promise.all(cases.map(read)));
    }"""
    results = json.loads(page.evaluate(script, json.dumps([name, manifest, size, cases])))
    for (kind, steps, strength), found in zip(cases, results, strict=True):
        try:
            schedule = shortened(family, make_request(family, 0, 64, steps, None, kind), steps, strength).schedule
        except LatentsmithError:
            assert found == "input"
            continue
        wanted = [(s.time, s.input_scale, *s.estimate, *s.update, *s.level) for s in schedule.steps]
        unread = [sampler.COLUMNS.index(column) for column in ("noiseScale", "nextInputScale", "targetTime")]
        np.testing.assert_allclose(np.delete(found, unread, 1), wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("strength: 0.5", "of initImage, which is not given"),
        ("initImage: new ImageData(9, 9), strength: 0", "more than 0 and at most 1"),
        ("initImage: new ImageData(9, 9), strength: 0.2, steps: 3", "leaves none of the 3 steps"),
        ("initImage: new File(['text'], 'notes.txt')", "cannot read notes.txt as an image"),
        ("initImage: 'fox.png'", "Give a Blob"),
        ("initImage: new ImageData(40000, 1)", "is 40000x1, and the most is"),
        ("references: new ImageData(9, 9)", "The references are a list"),
        ("references: [new ImageData(9, 9)]", "takes no reference images"),
    ],
)
def test_bad_pictures_and_strengths(page, options, said):
    message = webgpu.failure(page, f"model.generate({{ prompt: '', {options} }})")
    assert message.startswith("input: LatentsmithError") and said in message


def test_an_export_of_format_1_says_that_it_takes_no_picture(page, site):
    shutil.copytree(webgpu.FIXTURES / "format-1", site.parent / "earlier")
    webgpu.load_beside(page, "./earlier", runtime="./site", name="earlier")
    assert page.evaluate("[earlier, model].map(({ info }) => info.takesInitImage)") == [False, True]
    assert "Export it again" in webgpu.failure(page, "earlier.generate({ prompt: '', initImage: new ImageData(9, 9) })")


def choose(model, asked=None, size=(64, 64)):
    return references.choose_references(open_source(ModelAndLoraSettings(model=model)), [size], asked)


def test_a_run_trained_on_edits_takes_as_many_references_as_it_had(page, site, models, tmp_path):
    def sharpened(tensors):  # A random model barely attends to its references.
        return {
            key: each * (10 if "modulation" in key else 3 if "norm_q" in key else 1) for key, each in tensors.items()
        }

    stock.edit_weights((klein := stock.copy(models("klein"), tmp_path / "klein")) / "transformer", sharpened)
    for seed, folder in enumerate(("after", "before", "style")):
        (tmp_path / folder).mkdir()
        blotches((64, 64), seed).save(tmp_path / folder / "a.png")
    settings = QUIET | {"trigger": "redo", "resolution": 64, "lr": 0.05}
    given = [tmp_path / "before", tmp_path / "style"]
    latentsmith.train(tmp_path / "after", klein, run := tmp_path / "run", references=given, **settings)
    assert (choose(run, 1), choose(run, 0), choose(klein)) == ((1, True), (0, False), (1, False))

    assert latentsmith.export(run, to="webgpu", out=site.parent / "edit", size=64, no_verify=True)["references"] == 2
    webgpu.load_beside(page, "./edit", name="edit", variant="register")
    assert page.evaluate("[edit.info.references, edit.info.isEdit]") == [2, True]
    pair, settings = [blotches((64, 64), 5), blotches((128, 128), 6)], {"steps": 2, "guidance": 1, "seed": 1}
    found = image_from(page, "edit.generate", prompt="redo", references=pair, **settings)
    pipeline, pair[1] = stock.load(klein), pair[1].resize((64, 64), Image.Resampling.LANCZOS)
    pipeline.load_lora_weights(run / "lora.safetensors")
    wanted, swapped = (stock.draw(pipeline, "redo", references=each, **settings) for each in (pair, pair[::-1]))
    assert stock.psnr(found, wanted) >= 50 > stock.psnr(found, swapped)
    too_many = "edit.generate({ prompt: '', references: Array(3).fill(new ImageData(9, 9)) })"
    assert "at most 2 reference images" in (said := webgpu.failure(page, too_many)) and "--references 3" in said


def test_references_that_cannot_be_exported_are_refused_or_named(models, monkeypatch, capsys):
    for model, asked, said in [("sd15", 1, "takes no reference images"), ("klein", 9, "at most 8")]:
        with pytest.raises(LatentsmithError, match=said):
            choose(models(model), asked)
    size = (1024, 1024)
    monkeypatch.setattr(references, "BINDING_BYTES", references.key_bytes(open_model(models("klein")), size))
    assert choose(models("klein"), None, size).most == 0 and "so the page takes none" in capsys.readouterr().err
    with pytest.raises(LatentsmithError, match=r"no room in WebGPU for 1 reference image\. Give a smaller --size"):
        choose(models("klein"), 1, size)
