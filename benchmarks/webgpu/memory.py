"""The peak memory of loading an export and generating one image: the GPU's buffers, and what the processes hold.

    python benchmarks/webgpu/memory.py SITE [--memory low|high] [--host node|chromium] [--idle] [--image FILE]

An emulated GPU's buffers are part of the resident memory, as a phone's are. Node needs `make node_modules`. With --idle
there are six steps, and all is done but the kernels' arithmetic, for which Chromium's emulator would take an hour.
"""

import argparse
import base64
import json
import subprocess
import tempfile
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
from PIL import Image
from playwright.sync_api import sync_playwright

from latentsmith.exporters.webgpu.browser import BLANK_PAGE, FLAGS, find_browser
from latentsmith.exporters.webgpu.server import serving

SCRIPT = Path(__file__).with_suffix(".js")
PAGE_PROCESSES = ("--type=renderer", "--type=gpu-process")


@contextmanager
def sampling():
    """Yields a list that gathers what Chromium's renderers and GPU process hold. What they share counts once."""
    samples, ended = [], threading.Event()

    def held(child):
        with suppress(psutil.Error):
            if any(each in " ".join(child.cmdline()) for each in PAGE_PROCESSES):
                usage = child.memory_full_info()
                return getattr(usage, "pss", usage.rss)
        return 0

    def watch():
        while not ended.wait(0.25):
            samples.append(sum(map(held, psutil.Process().children(recursive=True))))

    threading.Thread(target=watch, daemon=True).start()
    yield samples
    ended.set()


def in_node(site, options):
    given = json.dumps(options | {"module": (site.resolve() / "latentsmith.js").as_uri()})
    # Browsers can free a buffer at once, which Node before 21 does only with this flag.
    is_old = int(subprocess.check_output(["node", "--version"], text=True)[1:].partition(".")[0]) < 21
    flags = ["--harmony-rab-gsab-transfer", "--experimental-default-type=module"] if is_old else []
    with subprocess.Popen(["node", *flags, SCRIPT, given], stdout=subprocess.PIPE) as node:
        result = next((line for line in node.stdout if line.startswith(b"{")), None)
        node.kill()  # With Dawn loaded, it may never end by itself.
    if result is None:
        raise SystemExit(f"Node ended with {node.returncode}, and no result.")
    return json.loads(result)


def in_chromium(_, options):
    """With a profile, since a private window keeps its cache storage in memory."""
    url = options["site"]
    with sync_playwright() as playwright, sampling() as samples:
        launch = playwright.chromium.launch_persistent_context
        with closing(launch(options["profile"], executable_path=find_browser(playwright), args=FLAGS)) as context:
            page = context.pages[0]
            page.route(url, lambda route: route.fulfill(content_type="text/html", body=BLANK_PAGE))
            page.route(f"{url}{SCRIPT.name}", lambda route: route.fulfill(path=SCRIPT))
            page.goto(url)
            page.evaluate(f"import('./{SCRIPT.name}').then((found) => {{ window.measure = found.measure; }})")
            page.unroute_all()
            got = page.evaluate("(options) => measure(options)", options | {"module": f"{url}latentsmith.js"})
    return got | {"resident": max(samples)}


HOSTS = {"node": in_node, "chromium": in_chromium}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("site", type=Path)
    parser.add_argument("--memory", choices=["low", "high"], default="low")
    parser.add_argument("--host", choices=HOSTS, default="node")
    parser.add_argument("--idle", action="store_true")
    parser.add_argument("--image", type=Path, help="where to save the image")
    given = parser.parse_args()
    with serving(given.site) as url, tempfile.TemporaryDirectory() as profile:
        options = {"site": url, "profile": profile, "memory": given.memory, "idle": given.idle}
        got = HOSTS[given.host](given.site, options)
    if given.image:
        Image.frombytes("RGBA", (got["width"], got["height"]), base64.b64decode(got["pixels"])).save(given.image)
    print(f"On {got['adapter']}, {'in' if got['foreseen']['isLowMemory'] else 'not in'} the low-memory mode")
    figures = {
        "Forecast": got["foreseen"]["memory"],
        "GPU buffers": got["peak"],
        "Resident, the page and its GPU": got["resident"],
        "Read again for each pass of the denoiser": got["perPass"],
    }
    print(*(f"{name}: {amount / 1e9:.2f} GB" for name, amount in figures.items() if amount is not None), sep="\n")


if __name__ == "__main__":
    main()
