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
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
from PIL import Image
from playwright.sync_api import sync_playwright

from latentsmith.exporters.webgpu.browser import BLANK_PAGE, FLAGS, find_browser
from latentsmith.exporters.webgpu.server import serving

SCRIPT = Path(__file__).with_suffix(".js")
PAGE_PROCESSES = ("--type=renderer", "--type=gpu-process", str(SCRIPT))


@contextmanager
def resident_peaks():
    """Of the processes that hold the page and its GPU, and of all the host's. Memory that they share counts once."""
    peaks, ended = Counter(), threading.Event()

    def watch():
        while not ended.wait(0.1):
            now = Counter()
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    command, usage = " ".join(child.cmdline()), child.memory_full_info()
                    held = 0 if "run-driver" in command else getattr(usage, "pss", usage.rss)
                    now.update(all=held, page=held * any(each in command for each in PAGE_PROCESSES))
            for name, held in now.items():
                peaks[name] = max(peaks[name], held)

    threading.Thread(target=watch, daemon=True).start()
    yield peaks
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
    with sync_playwright() as playwright:
        launch = playwright.chromium.launch_persistent_context
        with closing(launch(options["profile"], executable_path=find_browser(playwright), args=FLAGS)) as context:
            page = context.pages[0]
            page.route(url, lambda route: route.fulfill(content_type="text/html", body=BLANK_PAGE))
            page.route(f"{url}{SCRIPT.name}", lambda route: route.fulfill(path=SCRIPT))
            page.goto(url)
            page.evaluate(f"import('./{SCRIPT.name}').then((found) => {{ window.measure = found.measure; }})")
            page.unroute_all()
            return page.evaluate("(options) => measure(options)", options | {"module": f"{url}latentsmith.js"})


HOSTS = {"node": in_node, "chromium": in_chromium}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("site", type=Path)
    parser.add_argument("--memory", choices=["low", "high"], default="low")
    parser.add_argument("--host", choices=HOSTS, default="node")
    parser.add_argument("--idle", action="store_true")
    parser.add_argument("--image", type=Path, help="where to save the image")
    given = parser.parse_args()
    with serving(given.site) as url, tempfile.TemporaryDirectory() as profile, resident_peaks() as peaks:
        options = {"site": url, "profile": profile, "memory": given.memory, "idle": given.idle}
        got = HOSTS[given.host](given.site, options)
    if given.image:
        Image.frombytes("RGBA", (got["width"], got["height"]), base64.b64decode(got["pixels"])).save(given.image)
    print(f"On {got['adapter']}, {'in' if got['foreseen']['isLowMemory'] else 'not in'} the low-memory mode")
    figures = {
        "Forecast": got["foreseen"]["memory"],
        "GPU buffers": got["peak"],
        "Resident, the page and its GPU": peaks["page"],
        "Resident, the whole host": peaks["all"],
        "Read again for each pass of the denoiser": got["perPass"],
    }
    print(*(f"{name}: {amount / 1e9:.2f} GB" for name, amount in figures.items() if amount is not None), sep="\n")


if __name__ == "__main__":
    main()
