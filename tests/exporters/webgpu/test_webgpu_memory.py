"""The low-memory mode, the forecast, and loading offline, in Chromium."""

import json
import shutil
import threading
from contextlib import closing

import pytest
from support import stock, webgpu
from support.webgpu import failure, first_shard, manifest, plant

import latentsmith
from latentsmith.exporters.webgpu.weights import WeightBanks

pytestmark = pytest.mark.browser
REQUEST = {"prompt": "a fox", "negative": "rain", "steps": 2, "guidance": 3, "seed": 7}
BANK_BYTES = 1500
# Counts the GPU's buffers, and refuses any that would take them over `gpu.room`. Timeouts are 50 times as short.
SPIES = """window.gpu = { live: new Set(), peak: 0, room: Infinity, errors: [] };
const { createBuffer, popErrorScope } = GPUDevice.prototype, { destroy } = GPUBuffer.prototype, wait = setTimeout;
gpu.held = () => [...gpu.live].reduce((total, { size }) => total + size, 0);
GPUDevice.prototype.createBuffer = function (options) {
  const buffer = createBuffer.call(this, options);
  gpu.live.add(buffer);
  if (gpu.held() > gpu.room) gpu.errors = [new GPUOutOfMemoryError("full")];
  gpu.peak = Math.max(gpu.peak, gpu.held());
  return buffer;
};
GPUDevice.prototype.popErrorScope = function () {
  const error = gpu.errors.pop();
  return popErrorScope.call(this).then((real) => error ?? real);
};
GPUBuffer.prototype.destroy = function () { gpu.live.delete(this); destroy.call(this); };
window.setTimeout = (then, time) => wait(then, time < 5000 ? time / 50 : window.isHurried ? 1000 : time);
window.api = () => import("./site/latentsmith.js");
window.usingOnly = async (target, name, value, job) => {
  const before = Object.getOwnPropertyDescriptor(target, name);
  Object.defineProperty(target, name, { value, configurable: true });
  try { return await job(); } finally { before ? Object.defineProperty(target, name, before) : delete target[name]; }
};"""


class SmallBanks(WeightBanks):
    """So that a tiny network has as many banks as a released one."""

    def place(self, contents):
        limit, self.limit = self.limit, BANK_BYTES
        place = super().place(contents)
        self.limit = limit
        return place


class Host(webgpu.Quiet):
    """Records what is asked for, and holds any request whose path has `hung` in it."""

    asked, hung, released = [], None, threading.Event()

    def do_GET(self):
        self.asked.append(self.path)
        if self.hung and self.hung in self.path:
            self.released.wait()
        super().do_GET()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    out = tmp_path_factory.mktemp("host") / "site"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("latentsmith.exporters.webgpu.networks.WeightBanks", SmallBanks)
        model = webgpu.write_small_model(tmp_path_factory.mktemp("model"))
        latentsmith.export(model, to="webgpu", out=out, size=["16x16"], no_verify=True)
    return out


@pytest.fixture(scope="module")
def tab(site):
    with (
        webgpu.chromium() as browser,
        webgpu.static_host(site.parent, Host) as url,
        closing(browser.new_page()) as page,
    ):
        page.set_default_timeout(webgpu.PATIENCE)
        page.add_init_script(webgpu.ONE_DEVICE + SPIES)
        page.goto(url)
        yield page
        Host.released.set()


@pytest.fixture
def page(tab):
    """With nothing kept, and nothing counted."""
    tab.context.set_offline(False)
    tab.evaluate("""async () => {
      for (const name of await caches.keys()) await caches.delete(name);
      Object.assign(gpu, { live: new Set(), peak: 0, room: Infinity });
      window.isHurried = false;
    }""")
    Host.asked.clear()
    Host.hung = None
    return tab


@pytest.fixture(scope="module")
def ordinary(tab):
    """The image, the weights' bytes and the peak, with all of the weights on the GPU."""
    tab.evaluate("Object.assign(gpu, { live: new Set(), peak: 0, room: Infinity })")
    load(tab, cache=False)
    weights = tab.evaluate("gpu.held()")
    assert not tab.evaluate("model.isLowMemory")
    return webgpu.generate(tab, **REQUEST), weights, tab.evaluate("gpu.peak")


def load(page, folder="site", **options):
    webgpu.load_beside(page, folder, "./site", variant="register", **options)


def forecast(page, folder="site", **options):
    return page.evaluate("async (given) => (await api()).forecast(...given)", [folder, options])


def downloads():
    return [path for path in Host.asked if path.endswith(".bin")]


def test_streamed_weights_give_the_same_image_in_less_memory(ordinary, page, site):
    image, weights, peak = ordinary
    load(page, memory=0)
    assert page.evaluate("[model.isLowMemory, gpu.held()]") == [True, 0]
    Host.asked.clear()
    assert webgpu.generate(page, **REQUEST) == image != webgpu.generate(page, **REQUEST | {"prompt": "a hen"})
    assert page.evaluate("gpu.held()") == 0 and page.evaluate("gpu.peak") < peak - weights / 2 and not Host.asked

    checks = page.evaluate("model.test()")
    assert not any(check["fault"] for check in checks) and "image_encoder-16x16" in [each["name"] for each in checks]
    # The denoiser's banks do take turns: with all of them written before the first launch, the image is another.
    once = """async (request) => {
      const { StreamedWeights } = await import("./site/runtime/streaming.js");
      async function run(launches) {
        for (const { dispatch } of launches) await this.bring(dispatch);
        await this.gpu.run(launches);
      }
      const generate = () => model.generate(request).then(({ data }) => [...data], (error) => error.message);
      return usingOnly(StreamedWeights.prototype, "run", run, generate);
    }"""
    spoiled = page.evaluate(once, REQUEST)
    assert "not finite" in spoiled or bytes(spoiled) != image.convert("RGBA").tobytes()


def test_a_stream_survives_cancelling_and_an_emptied_cache(ordinary, page):
    load(page, memory=0)
    cancel = """async (request) => {
      const stop = new AbortController(), { match } = Cache.prototype;
      let reads = -Infinity;
      function counted(key) { if (++reads === 3) stop.abort(); return match.call(this, key); }
      const generate = () => model.generate({ ...request, signal: stop.signal, onStep: () => { reads = 0; } });
      return usingOnly(Cache.prototype, "match", counted, generate).catch(({ name }) => [name, gpu.held()]);
    }"""
    assert page.evaluate(cancel, REQUEST) == ["AbortError", 0]
    page.evaluate("""async () => {
      const cache = await caches.open((await caches.keys())[0]);
      for (const key of await cache.keys()) await cache.delete(key);
    }""")
    Host.asked.clear()
    assert webgpu.generate(page, **REQUEST) == ordinary[0] and len(set(downloads())) == len(downloads()) > 0


def test_banks_share_buffers_only_as_far_as_they_must(page, site):
    script = """async ([network, program, rooms]) => {
      const { placeBanks } = await import("./site/runtime/streaming.js");
      return rooms.map((room) => placeBanks(network, program, room));
    }"""
    network = manifest(site)["networks"]["denoiser"]
    program = json.loads((site / "programs/denoiser-16x16.json").read_text())
    uses = [{each - len(program["slots"]) for each in dispatch["bindings"]} for dispatch in program["dispatches"]]
    sizes = {bank: sum(part["bytes"] for part in parts) for bank, parts in enumerate(network["banks"])}
    places = {bank: [at for at, used in enumerate(uses) if bank in used] for bank in sizes}
    lives = {bank: set(range(each[0], each[-1] + 1)) for bank, each in places.items() if each}
    whole = sum(sizes[bank] for bank in lives)
    least, most, all_of_it = placements = page.evaluate(script, [network, program, [0, 0.8 * whole, whole]])
    assert sum(least["sizes"]) < sum(most["sizes"]) <= 0.8 * whole and len(all_of_it["sizes"]) == len(lives)
    for placement in placements:
        homes = placement["homes"]
        assert all(sizes[bank] <= placement["sizes"][homes[bank]] for bank in lives)
        assert not any(lives[a] & lives[b] for a in lives for b in lives if a < b and homes[a] == homes[b])


@pytest.mark.parametrize("moment", ["load", "generate"])
def test_a_failed_allocation_leads_to_the_low_memory_mode(ordinary, page, moment):
    image, weights, _ = ordinary
    load(page, memory=0)
    webgpu.generate(page, **REQUEST)
    least = page.evaluate("gpu.peak")
    # A tiny model's scratch outweighs its weights, so for `load` only the allocation of them all is refused.
    script = """([moment, room]) => {
      gpu.room = moment === "load" ? Infinity : room;
      gpu.errors = moment === "load" ? [new GPUOutOfMemoryError("full")] : [];
    }"""
    page.evaluate(script, [moment, least + weights / 4])
    load(page)
    assert page.evaluate("model.isLowMemory") == (moment == "load")
    assert webgpu.generate(page, **REQUEST) == image and page.evaluate("[model.isLowMemory, gpu.held()]") == [True, 0]


def test_what_cannot_fit_is_refused_before_the_download(page):
    def refusal(options, target="window", name="unused", value=0):
        job = f"async () => (await api()).load('site', {options})"
        return failure(page, f"usingOnly({target}, '{name}', {value}, {job})")

    full = "async () => ({ quota: 5000, usage: 4000 })"
    assert "cannot use the browser's storage" in refusal("{ memory: 0 }", "window", "caches", "undefined")
    assert refusal("{ memory: 0, cache: false }").startswith("storage:")
    assert "storage has 1 MB free, and " in refusal("{ memory: 0 }", "StorageManager.prototype", "estimate", full)
    assert refusal("{ memory: 'little' }").startswith("input:") and refusal("{ memory: NaN }").startswith("input:")
    assert refusal("{}", "gpu", "room", 1000).startswith("out-of-memory:")
    assert not downloads()
    refuse = "async () => { throw new DOMException('', 'QuotaExceededError'); }"
    assert "storage is full" in refusal("{ memory: 0 }", "Cache.prototype", "put", refuse)
    assert refusal("{}", "window", "caches", "undefined") == "no error"


@pytest.fixture(scope="module")
def large(site):
    """Its manifest claims 2 GB for the denoiser's banks, and its second size 2 GB of scratch for the decoder."""
    copy = shutil.copytree(site, site.parent / "large", ignore=shutil.ignore_patterns("*.bin"))
    found = manifest(copy)
    banks = found["networks"]["denoiser"]["banks"]
    part = 2 * 10**9 // len(banks) // 8
    banks[:] = [[{"sha256": f"{bank}{at}".zfill(64), "bytes": part} for at in range(8)] for bank in range(len(banks))]
    size, path = found["sizes"][0], "programs/wide.json"
    shutil.copy(copy / size["decoder"]["program"], copy / path)
    wide = size | {"width": 32, "decoder": size["decoder"] | {"name": "wide", "program": path}}
    stock.edit_json(copy / "manifest.json", networks=found["networks"], sizes=[size, wide])
    plant(copy, path, '"slots":[', '"slots":[2000000000,')
    return copy.name


MAC = "Mozilla/5.0 (Macintosh; Intel Mac OS X 10_15_7) AppleWebKit/605.1.15 Version/26.0 Safari/605.1.15"


@pytest.mark.parametrize(
    ("navigator", "budget"),
    [
        ({"userAgent": "Mozilla/5.0 (iPhone; CPU iPhone OS 18_6 like Mac OS X) Mobile/15E148"}, 1.2e9),
        ({"userAgent": MAC, "maxTouchPoints": 5}, 1.2e9),
        ({"userAgent": MAC, "maxTouchPoints": 0}, None),
        ({"userAgent": "Mozilla/5.0 (Linux; Android 10; K) Mobile Safari/537.36", "deviceMemory": 4}, 1.29e9),
        ({"userAgent": "Mozilla/5.0 (Windows NT 10.0)", "deviceMemory": 4}, 1.29e9),
        ({"userAgent": "Mozilla/5.0 (Windows NT 10.0)", "deviceMemory": 8, "maxTouchPoints": 10}, None),
    ],
    ids=["iPhone", "iPad", "Mac", "Android", "small laptop", "touch laptop"],
)
def test_the_forecast_follows_the_device(page, large, navigator, budget):
    script = """([navigator, folder]) => usingOnly(window, "navigator", navigator, async () => {
      const { forecast } = await api();
      return Promise.all([{}, { size: "32x16" }, { memory: "high" }, { cache: false }].map((o) => forecast(folder, o)));
    })"""
    usual, wide, high, unkept = page.evaluate(script, [navigator, large])
    assert usual["fits"] and usual["warning"] is None and 2e9 < usual["storage"] <= usual["download"] < 2.1e9
    assert usual["isLowMemory"] == bool(budget) and not high["isLowMemory"] and high["memory"] > 2e9
    assert usual["canKeep"] and not unkept["canKeep"]
    assert [each["fits"] for each in (wide, high, unkept)] == [not budget] * 3
    if budget:
        assert 0.6 * budget < usual["memory"] <= budget
        assert wide["warning"].startswith("At 32x16 this model needs about 2.") and "storage" in unkept["warning"]
    assert not downloads() and page.evaluate("caches.keys()") == []


def test_a_kept_model_loads_offline_and_a_new_upload_is_picked_up(ordinary, page, site):
    copy = shutil.copytree(site, site.parent / "changing")
    before = forecast(page, "changing")
    load(page, "changing")
    assert before["storage"] == sum((site.parent / path[1:]).stat().st_size for path in set(downloads()))
    assert forecast(page, "changing")["download"] == 0 < before["storage"] < before["download"]

    page.context.set_offline(True)
    load(page, "changing")
    assert webgpu.generate(page, **REQUEST) == ordinary[0] != webgpu.generate(page, **REQUEST, sampler="euler-a")
    for call in ("model.imageEncoder(new Float32Array(768))", "(await api()).load('site')"):
        message = failure(page, call)
        assert message.startswith("network:") and "You are offline" in message and "CORS" not in message

    page.context.set_offline(False)
    assert failure(page, "model.imageEncoder(new Float32Array(768))") == "no error"
    page.evaluate(
        "async (url) => (await caches.open(`latentsmith ${location}changing/`)).delete(url)",
        f"changing/weights/{first_shard(site).name}",
    )
    assert forecast(page, "changing")["download"] == first_shard(site).stat().st_size
    stock.edit_json(copy / "manifest.json", name="newer")
    load(page, "changing")
    page.context.set_offline(True)
    assert page.evaluate("async () => (await (await api()).describe('changing')).name") == "newer"


def test_a_file_that_hangs_times_out(page):
    page.evaluate("window.isHurried = true")
    Host.hung = "programs/sampler"
    message = failure(page, "(await api()).load('site')")
    assert message.startswith("network:") and "sampler-16x16.json. The server sent nothing for 30 seconds" in message
    Host.hung = None
    load(page)
    Host.hung = "manifest.json"  # As on a network that is there, but carries nothing.
    load(page)
    assert page.evaluate("model.info.sizes") == ["16x16"]
