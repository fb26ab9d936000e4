"""The page, used as a visitor would. Loading and keeping are real, and a stand-in does what is slow on the GPU.

The last test here, and those of test_webgpu_page.py, run the real module from start to finish.
"""

import base64
import io
import re
import shutil
import threading
from contextlib import closing, contextmanager
from urllib.parse import quote, urlsplit

import pytest
from PIL import Image
from playwright.sync_api import Error, expect
from support import stock, webgpu
from support.webgpu import plant
from support.writable_hub import in_place_of_the_hub

import latentsmith
from latentsmith.exporters.webgpu.server import serving

pytestmark = pytest.mark.browser
TITLE, EXAMPLES = "<b>Cats</b> & é", ["ohwx on a beach", "<i>ohwx</i> in snow"]
DOWNLOAD = re.compile(r"The first image downloads \d MB, which this browser keeps")
PHONE = {"width": 360, "height": 640}
# An image's colour is its seed. A prompt that says "wait" or "fail" does so after the first preview.
STAND_IN = """export const describe = async (url) => ({ ...(await realDescribe(url)), ...window.info });
const filled = (width, height, value) =>
  new ImageData(new Uint8ClampedArray(4 * width * height).map((_, at) => (at % 4 === 3 ? 255 : value)), width);
const slow = {
  async generate({ signal, onStep, initImage, references, ...rest }) {
    const seen = (image) => image && [image.width, image.height, image.data[0]];
    window.asked = { ...rest, seed: `${rest.seed}`, initImage: seen(initImage), references: references.map(seen) };
    onStep({ step: 1, steps: 2, preview: filled(4, 4, 0) });
    if (rest.prompt.includes("fail")) throw new Error("The GPU is on fire.");
    if (rest.prompt.includes("wait")) await new Promise((_, reject) => { signal.onabort = reject; });
    return filled(...rest.size.split("x").map(Number), Number(rest.seed % 256n));
  },
  test: async ({ onCheck }) => Array.from({ length: 30 }, (_, at) => {
    const check = { name: `stage ${at}`, decibels: 99, milliseconds: 1, fault: window.fault ?? null };
    return onCheck(check), check;
  }),
  benchmark: async () => ({ size: "32x32", secondsPerStep: 0.25, gflops: 1234.5, text: "0.25 s a step" }),
  tuning: () => ({ chosen: [], passedOver: [{ kind: "linear", kernel: "fancy", reason: "it is wrong" }] }),
};
export const load = async (url, options) => Object.assign(await realLoad(url, (window.loadedWith = options)), slow);
const realLoad ="""
HURRY = "const wait = setTimeout; setTimeout = (then, time, ...rest) => wait(then, time / 20, ...rest)"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return webgpu.write_small_model(tmp_path_factory.mktemp("model") / "small")


@pytest.fixture(scope="module")
def real(model, tmp_path_factory):
    out, page = tmp_path_factory.mktemp("real") / "site", {"title": TITLE, "trigger": "ohwx", "example": EXAMPLES}
    latentsmith.export(model, to="webgpu", out=out, size=["32x32", "48x32"], no_verify=True, **page)
    return out


@pytest.fixture(scope="module")
def site(real, tmp_path_factory):
    copy = shutil.copytree(real, tmp_path_factory.mktemp("stand-in") / "site")
    plant(copy, "latentsmith.js", "export const describe =", "const realDescribe =")
    plant(copy, "latentsmith.js", "export const load =", STAND_IN)
    return copy


@pytest.fixture(scope="module")
def url(site):
    with serving(site) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with webgpu.chromium() as opened:
        yield opened
    expect.set_options(timeout=None)


@pytest.fixture
def page(browser):
    with closing(browser.new_context(viewport=PHONE, permissions=["clipboard-read", "clipboard-write"])) as context:
        context.set_default_timeout(60_000)
        opened, errors = context.new_page(), []
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
        assert errors == []


def visit(page, url=None):
    page.goto(url) if url else page.reload()
    page.get_by_text("Ready.").wait_for()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, label):
    return page.get_by_label(label, exact=True)


def generate(page, until="Done in", **values):
    for label, value in values.items():
        field(page, label).fill(value)
    field(page, "Prompt").press("Enter")
    page.get_by_text(until).wait_for()
    return page.evaluate("window.asked")


def shade(page):
    return webgpu.canvas(page).getpixel((0, 0))[0]


def picture(value, size=(90, 60)):
    Image.new("RGB", size, (value,) * 3).save(buffer := io.BytesIO(), "PNG")
    return {"name": f"{value}.png", "mimeType": "image/png", "buffer": buffer.getvalue()}


def test_it_has_a_title_a_trigger_and_examples(page, site, url):
    assert "<title>&lt;b&gt;Cats&lt;/b&gt; &amp; é</title>" in (site / "index.html").read_text("utf-8")
    visit(page, url)
    assert page.title() == page.get_by_role("heading").inner_text() == TITLE and not page.locator("b, i").count()
    assert field(page, "Prompt").input_value() == EXAMPLES[0] and not button(page, "Reload").count()
    field(page, "Prompt").dispatch_event("keydown", {"key": "Enter", "keyCode": 229})  # Safari's, in a composition.
    assert page.get_by_text("Ready.").is_visible()
    button(page, EXAMPLES[1]).press("Enter")
    assert generate(page)["prompt"] == EXAMPLES[1]
    field(page, "Prompt").fill("a hat")
    expect(page.get_by_text("no trigger word")).to_be_visible()
    button(page, "ohwx").click()
    assert field(page, "Prompt").input_value() == "ohwx, a hat" and not page.get_by_text("no trigger word").count()


def test_the_history_outlasts_a_cancel_a_failure_and_a_reload(page, url):
    visit(page, url)
    first = generate(page, Prompt="one", Steps="3")
    generate(page, "with seed 200", Prompt="two", Steps="4", Seed="200 ")
    generate(page, "Step 1 of 2", Prompt="wait", Seed="-1")
    assert webgpu.canvas(page).size == (4, 4)
    page.keyboard.press("Escape")
    page.get_by_text(f"Cancelled. The seed was {page.evaluate('asked.seed')}.").wait_for()
    assert shade(page) == 200
    generate(page, "on fire", Prompt="fail")
    assert shade(page) == 200 and button(page, "Save").is_enabled()

    visit(page)
    assert (field(page, "Prompt").input_value(), field(page, "Steps").input_value()) == ("fail", "4")
    assert not urlsplit(page.url).query  # The host would get that.
    page.get_by_text("Seed 200 · 32 × 32").wait_for()
    page.get_by_role("radio", name="two, seed 200").press("ArrowRight")
    page.get_by_text(f"Seed {first['seed']} ").wait_for()
    with page.expect_download() as saved:
        button(page, "Save").press("Enter")
    assert saved.value.suggested_filename == f"one-{first['seed']}.png"
    assert Image.open(saved.value.path()).getpixel((0, 0))[0] == shade(page) == int(first["seed"]) % 256
    button(page, "Copy its link").click()
    button(page, "Copied").wait_for()
    link = page.evaluate("navigator.clipboard.readText()")
    button(page, "Use its settings").click()
    assert generate(page) == first
    for name, count in (("Delete", 2), ("Undo", 3), ("Delete", 2)):
        button(page, name).click()
        expect(page.get_by_role("radio")).to_have_count(count)
    visit(other := page.context.new_page(), link)
    expect(other.get_by_role("radio")).to_have_count(2)
    assert generate(other) == first


def test_it_works_where_nothing_can_be_stored(page, url):
    page.add_init_script("""for (const name of ["indexedDB", "caches"])
      Object.defineProperty(window, name, { get() { throw new DOMException("", "SecurityError"); } });""")
    visit(page, url)
    expect(page.get_by_text("which this browser cannot keep")).to_be_visible()
    generate(page, Seed="9")
    expect(page.get_by_text("does not keep the history")).to_be_visible()
    expect(page.get_by_text("the next visit downloads")).to_be_visible()
    assert shade(page) == 9


def test_what_a_link_asks_for_in_vain_is_named_and_the_rest_is_used(page, url):
    visit(page, f"{url}?prompt=a+fox&size=512x512&sampler=lcm&steps=51&guidance=high&seed=7%20&memory=low&ref=news")
    note = page.get_by_text("The link's").inner_text()
    assert "size “512x512” is left out, since this page takes 32x32 or 48x32" in note
    assert "steps “51”" in note and "1 to 50" in note and "guidance “high”" in note and "seed" not in note
    wanted = {"prompt": "a fox", "size": "32x32", "sampler": "lcm", "guidance": 7.5, "seed": "7"}
    assert wanted.items() <= generate(page).items() and page.evaluate("loadedWith.memory") == "low"
    assert urlsplit(page.url).query == "ref=news"
    page.goto(f"{url}?ref=news#size=48×32&seed={2**64}&sampler=%3Cb%3E")  # In the same tab, with no reload.
    expect(page.get_by_text("The link's")).to_contain_text(re.compile(f"seed “{2**64}”.*sampler “<b>”"))
    assert field(page, "Size").input_value() == "48x32"
    field(page, "Seed").fill("seven")
    button(page, "Generate").click()
    assert "whole number" in page.evaluate("document.activeElement.validationMessage")


def test_a_cut_prompt_and_an_unused_negative_prompt_are_pointed_out(page, url, model):
    tokenizer, prompt = stock.load(model).tokenizer, "a " * 74 + "zebra crossing"
    tokens = len(tokenizer(prompt, add_special_tokens=False).input_ids)
    visit(page, url)
    generate(page, "The prompt was cut", Prompt=prompt, Guidance="1", **{"Negative prompt": "rain"})
    said = f"This has {tokens} tokens, and the model reads only the first 75. It is cut at “zebra crossing”."
    assert page.get_by_text(said).is_visible() and page.get_by_text("not used unless guidance is above 1").is_visible()
    assert page.get_by_text("negative “rain” (not used)").is_visible()
    field(page, "Prompt").fill("a " * 75)
    field(page, "Guidance").fill("2")
    assert not page.get_by_text(re.compile("tokens|not used unless")).count()


@pytest.mark.parametrize("fault", [None, "The decoder differs."])
def test_the_device_tests_verdict_is_on_a_phones_screen_and_its_report_can_be_copied(page, url, fault):
    visit(page, url)
    page.evaluate("(fault) => { window.fault = fault; }", fault)
    button(page, "Test this device").click()
    verdict = page.get_by_role("alert" if fault else "status").filter(has_text=fault or "0.25 s, at 1230 GFLOPS")
    expect(verdict).to_be_in_viewport(ratio=1)
    button(page, "Copy the report").click()
    button(page, "Copied").wait_for()
    report = page.evaluate("navigator.clipboard.readText()")
    assert all(each in report for each in ("0.25 s a step", fault or "Every stage", "fancy was passed over", "Chrome"))
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_later_download_is_shown_with_the_job_that_needs_it(page, url):
    visit(page, url)
    button(page, "Test this device").click()
    page.get_by_text("Every stage matches").first.wait_for()
    generate(page, "Step 1 of 2", Prompt="wait")
    page.evaluate("loadedWith.onProgress({ loaded: 1e6, total: 2e6 })")
    assert "1 MB of 2 MB" in page.locator("#status").inner_text()
    assert "Every stage matches" in page.locator("#test-status").inner_text()


def test_pictures_are_chosen_dropped_pasted_and_reused(page, url):
    def give(event, target, file):
        script = """(target, [event, data]) => {
          const files = new DataTransfer();
          files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt())], "a.png"));
          const given = { dataTransfer: files, clipboardData: files, bubbles: true };
          target.dispatchEvent(new (event === "drop" ? DragEvent : ClipboardEvent)(event, given));
        }"""
        target.evaluate(script, [event, base64.b64encode(file["buffer"]).decode()])

    page.add_init_script("window.info = { references: 2, isEdit: true }")
    page.on("filechooser", lambda _: None)  # Playwright takes a moment to start listening.
    visit(page, url)
    page.keyboard.press("Tab")
    expect(button(page, "Choose, drop or paste a reference")).to_be_focused()
    assert page.get_by_text("This model edits a picture").is_visible()
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Enter")
    chooser.value.set_files([picture(10), picture(0) | {"buffer": b"no picture"}])
    page.get_by_text("“0.png” was not added").wait_for()
    give("paste", field(page, "Prompt"), picture(20))
    page.get_by_alt_text("reference 2").wait_for()
    give("drop", page.locator("h1"), picture(99))
    page.get_by_text("takes at most 2").wait_for()
    give("drop", page.get_by_text("Starting image"), picture(30))
    field(page, "Strength").fill("0.4")
    asked = generate(page, Seed="40")
    assert (asked["references"], asked["initImage"]) == ([[48, 32, 10], [48, 32, 20]], [48, 32, 30])
    assert asked["strength"] == 0.4

    for name in ("Remove the reference 1", "Remove the starting image", "Use as a reference"):
        button(page, name).click()
    page.get_by_alt_text("reference 2").wait_for()
    edited = generate(page, "with seed 41", Seed="41")
    assert (edited["references"], edited["initImage"], edited["strength"]) == ([[48, 32, 20], [48, 32, 40]], None, None)
    visit(page)
    page.get_by_role("radio", name="seed 40").check()
    button(page, "Use its settings").click()
    assert generate(page) == asked


def test_a_model_that_cannot_fit_says_so_before_any_download(page, site, tmp_path):
    copy, requests = shutil.copytree(site, tmp_path / "site"), []
    networks = webgpu.manifest(copy)["networks"]
    networks["denoiser"]["table"] = [{"sha256": f"{each:064x}", "bytes": 2**24} for each in range(600)]
    stock.edit_json(copy / "manifest.json", networks=networks)
    page.add_init_script("navigator.storage.estimate = async () => ({ quota: 1e9, usage: 0 })")
    page.on("request", lambda request: requests.append(request.url))
    with serving(copy) as url:
        visit(page, f"{url}?memory=low")
        warning = page.evaluate("import('./latentsmith.js').then((m) => m.forecast('./', { memory: 'low' }))")[
            "warning"
        ]
        expect(page.get_by_text(warning)).to_be_visible()
    assert page.get_by_text("downloads 10.1 GB").is_visible() and not any("weights/" in each for each in requests)


@contextmanager
def faulty_host(site, path, fault):
    released = threading.Event()

    class Faulty(webgpu.Quiet):
        def do_GET(self):
            if not re.search(path, self.path):
                super().do_GET()
            elif fault == "hangs":
                released.wait()
            else:
                self.send_error(404)

    with webgpu.static_host(site, Faulty) as url:
        try:
            yield url
        finally:
            released.set()


@pytest.mark.parametrize(
    ("path", "fault", "said"),
    [
        ("runtime/noise.js", "is missing", "scripts did not load"),
        ("page/link.js", "hangs", "slow to arrive"),
        ("manifest.json", "is missing", "answers 404"),
    ],
)
def test_a_page_that_cannot_start_says_so(page, site, path, fault, said):
    page.add_init_script(HURRY)
    with faulty_host(site, path, fault) as url:
        page.goto(url, wait_until="commit")
        page.get_by_role("alert").filter(has_text=said).wait_for()
        assert button(page, "Reload").is_visible() and not page.get_by_text("Starting…").count()


def test_a_hung_program_times_out(page, site):
    page.add_init_script(HURRY.replace("20", "60"))
    with faulty_host(site, "programs/decoder-32", "hangs") as url:
        page.goto(url)
        page.get_by_text("decoder-32x32.json. The server sent nothing").wait_for()
        generate(page, "The seed was")
        assert page.get_by_text("sent nothing").is_visible() and button(page, "Generate").is_enabled()


def test_it_works_offline_and_gives_way_to_whatever_is_served_there_next(page, site, tmp_path):
    def has_worker():
        return page.evaluate("navigator.serviceWorker.getRegistrations().then((found) => found.length > 0)")

    first, second = (shutil.copytree(site, tmp_path / name) for name in ("first", "second"))
    plant(second, "latentsmith.js", "rest.seed % 256n", "rest.seed + 100n")
    with serving(first) as url:
        visit(page, url)
        assert page.get_by_text(DOWNLOAD).is_visible() and not has_worker()
        generate(page)
        page.get_by_text("works offline").wait_for()
    port = [urlsplit(url).port]
    visit(page, f"{url}index.html?sampler=ddim&size=48x32")
    assert page.get_by_text("the copy that your browser kept").is_visible() and page.title() == TITLE
    with serving(second, port):  # This tab stays wholly the first export's, and a new one is wholly the second's.
        generate(page, Seed="1")
        visit(other := page.context.new_page(), url)
        generate(other, Seed="1")
        assert (shade(page), shade(other)) == (1, 101)
        other.get_by_text("works offline").wait_for()
        visit(other)
        other.get_by_text("works offline").wait_for()
    visit(page, url)
    generate(page, Seed="2")
    assert shade(page) == 102
    with serving(first, port):
        generate(other, "Reload the page to go on")

    (tmp_path / "index.html").write_text("<title>Another program</title>")
    with webgpu.static_host(tmp_path) as foreign, serving(tmp_path, port):
        page.goto(foreign)
        page.goto(url)
        assert page.title() == "Another program"
        page.evaluate("""async () => {
          while (await navigator.serviceWorker.getRegistration()) await new Promise((wake) => setTimeout(wake, 20));
        }""")
    with pytest.raises(Error, match="ERR_CONNECTION_REFUSED"):
        page.context.new_page().goto(url)


def test_a_half_updated_host_is_not_kept_and_a_visitor_can_remove_the_model(page, site, tmp_path):
    copy = shutil.copytree(site, tmp_path / "site")
    (copy / "page.css").write_text("/* The page is the user's to edit. */")
    (noise := copy / "runtime/noise.js").write_bytes(noise.read_bytes() + b"// Another version's.")
    with serving(copy) as url:
        visit(page, url)
        generate(page)
        assert not page.evaluate("import('./page/copy.js').then((copy) => copy.keepPage())")
        page.get_by_text("The model is kept in this browser. ").wait_for()
        shutil.copy(site / "runtime/noise.js", noise)
        visit(page)
        page.get_by_text("works offline").wait_for()
        button(page, "Remove the kept model").click()
        page.get_by_text(DOWNLOAD).wait_for()
        assert not page.evaluate("navigator.serviceWorker.getRegistration()") and page.get_by_role("radio").count() == 1


def test_a_published_space_draws_in_a_frame_and_then_offline(page, real, model, tmp_path, monkeypatch):
    """As the Hub serves one: from a host of its own, through a redirect, with a script added, and in a frame."""

    class Space(webgpu.Quiet):
        def do_GET(self):
            if self.path.partition("?")[0] != "/":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", f"/index.html{self.path[1:]}")
            return self.end_headers()

    with in_place_of_the_hub(monkeypatch, tmp_path) as hub:
        latentsmith.publish(real, to="me/cat", public=True, weights_to="me/weights")
        for name, data in hub.repos["spaces/me/cat"].files.items():
            (path := tmp_path / "space" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.replace(b"<head>", b"<head><script>window.huggingface={}</script>"))
        (tmp_path / "space/page/link.js").write_text(
            (real / "page/link.js").read_text("utf-8").replace('"https://huggingface.co"', '"*"'), "utf-8"
        )
        with webgpu.static_host(tmp_path / "space", Space) as space, webgpu.static_host(tmp_path) as outer:
            (tmp_path / "index.html").write_text(f"""<iframe></iframe><script>
              document.querySelector("iframe").src = "{space}" + location.search + location.hash;
              onmessage = ({{ data }}) => history.replaceState(null, "", data.hash);</script>""")
            page.goto(f"{outer}?prompt={quote(EXAMPLES[0])}&steps=2&sampler=ddim&seed=3")
            frame = page.locator("iframe").element_handle().content_frame()
            frame.get_by_text("Ready.").wait_for()
            generate(frame, Seed="5")
            frame.get_by_text("works offline").wait_for()
    wanted = stock.draw(stock.load(model, "ddim"), EXAMPLES[0], size=(32, 32), steps=2, guidance=7.5, seed=5)
    assert frame.get_by_text("Using a picture downloads 1 MB more").is_visible()
    assert stock.psnr(webgpu.canvas(frame), wanted) >= 50 and "seed=5" in urlsplit(page.url).fragment
    visit(page, f"{space}#{urlsplit(page.url).fragment}")
    generate(page)
    assert stock.psnr(webgpu.canvas(page), wanted) >= 50
