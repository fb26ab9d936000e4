"""The web interface in Chromium, beside a plain way to see the same: `python benchmarks/ui.py [PART]...`.

`dataset` and `run` time a page until its first screen is drawn, on a server that has not seen those files. `training`
opens and closes a run's page in turns, while the starter trains on every core of the same machine.
"""

import argparse
import io
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from playwright.sync_api import sync_playwright

from latentsmith.demo.dataset import sample_dataset, write_dataset
from latentsmith.exporters.webgpu.server import serving

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.datasets import make_image
from support.pages import FLAGS
from support.servers import wait_until
from support.ui import Interface

IMAGES, STEPS, REPEATS = 10_000, 100_000, 5
DRAWN = """(selector) => {
  const seen = [...document.querySelectorAll(selector)].filter((image) => {
    const { top, bottom } = image.getBoundingClientRect();
    return top < innerHeight && bottom > 0;
  });
  return seen.length > 0 && seen.every((image) => image.complete && image.naturalWidth);
}"""
SCROLL = """async (speed) => {
  const gaps = [], start = performance.now(), from = scrollY;
  for (let last = start; last - start < 10000; ) {
    const now = await new Promise(requestAnimationFrame);
    gaps.push(now - last);
    last = now;
    scrollTo(0, from + ((now - start) * speed) / 1000);
  }
  return gaps;
}"""


def write_large_dataset(folder: Path) -> None:
    """Captioned JPEGs of 2048×1536 with a photograph's grain, about 1 MB each. They are hard links to 50 files."""
    folder.mkdir(parents=True)
    for number in range(IMAGES):
        path = folder / f"{number:05d}.jpg"
        if number < 50:
            grain = np.random.default_rng(number).normal(0, 8, (1536, 2048, 1))
            pixels = np.asarray(make_image(number, (2048, 1536))) + grain
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
        else:
            path.hardlink_to(folder / f"{number % 50:05d}.jpg")
        path.with_suffix(".txt").write_text(f"photograph {number}, of a cat on a sofa by a window in the evening")
    cards = "".join(
        f'<figure style="display:inline-block;margin:7px"><img src="{path.name}" loading="lazy" width="190" '
        f'height="200"><textarea rows="6">{path.with_suffix(".txt").read_text()}</textarea></figure>'
        for path in sorted(folder.glob("*.jpg"))
    )
    (folder / "plain.html").write_text(f"<!doctype html>{cards}")


def write_long_run(run: Path) -> None:
    """As `train` would leave it after a step each second, with a checkpoint and two previews every 250."""
    rng, preview = random.Random(0), io.BytesIO()
    make_image(0, (512, 512)).save(preview, "png")
    (run / "previews").mkdir(parents=True)
    (run / "config.toml").write_text(f'format = 1\nmodel = "klein-4b"\nsteps = {STEPS}\n')
    (run / ".latentsmith-run").touch()
    with (run / "metrics.jsonl").open("w") as metrics, (run / "events.jsonl").open("w") as events:
        for step in range(1, STEPS + 1):
            rows = [{"loss": rng.random(), "lr": 1e-4, "grad_norm": rng.random(), "seconds": 1.0, "memory": 10**10}]
            rows += [{"validation_loss": 1 / step**0.1}] * (step % 50 == 0)
            for values in rows:
                print(json.dumps({"step": step} | values), file=metrics)
                print(json.dumps({"kind": "metric", "time": step, "step": step, "values": values}), file=events)
            if step % 2 == 0:
                progress = {"kind": "progress", "time": step, "stage": "Training", "done": step, "total": STEPS}
                print(json.dumps(progress), file=events)
            if step % 250 == 0:
                (checkpoint := run / f"checkpoints/step-{step:06d}").mkdir(parents=True)
                (checkpoint / "lora.safetensors").touch()
                for number in range(2):
                    (run / f"previews/step-{step:06d}-{number}.png").write_bytes(preview.getvalue())
    (run / "plain.html").write_text("""<!doctype html><canvas></canvas><img><script type="module">
      const rows = (await (await fetch("metrics.jsonl")).text()).trim().split("\\n").map((line) => JSON.parse(line));
      const pen = document.querySelector("canvas").getContext("2d");
      for (const { step, loss } of rows) pen.lineTo(step / 400, loss * 150);
      pen.stroke();
      document.querySelector("img").src = "previews/step-100000-0.png";</script>""")


def first_screen(page, address: str, selector: str) -> float:
    started = time.perf_counter()
    page.goto(address, wait_until="commit")
    page.wait_for_function(DRAWN, arg=selector)
    return time.perf_counter() - started


def frames(page) -> str:
    gaps = np.array(page.evaluate(SCROLL, 2000)[1:])
    return f"{1000 / gaps.mean():.0f} frames a second, {np.mean(gaps > 50):.1%} of them over 50 ms"


def compare(ui: Interface, browser, name: str, address: str, selector: str) -> None:
    ours, plain = [], []
    with serving(ui.folder / name) as url:
        for repeat in range(REPEATS):
            shutil.rmtree(ui.folder / ".latentsmith", ignore_errors=True)
            with ui.running(), ui.page(browser, "/new") as page:
                ours.append(first_screen(page, address, selector))
                if name == "photos" and not repeat:
                    print(f"  scrolling at 2,000 px a second, while the images are checked: {frames(page)}")
                    for job in ui.jobs():
                        job.kill()
                    print(f"  and with no check: {frames(page)}")
                assert not ui.has_torch()
            with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
                plain.append(first_screen(page, f"{url}plain.html", "img"))
                if name == "photos" and not repeat:
                    print(f"  scrolling the plain page: {frames(page)}")
    middle, theirs = statistics.median(ours), statistics.median(plain)
    print(f"  first screen: {middle:.2f} s (at most {max(ours):.2f}); plain {theirs:.2f} s; {theirs / middle:.2f}x")


def dataset(ui: Interface, browser) -> None:
    write_large_dataset(ui.folder / "photos")
    compare(ui, browser, "photos", "/dataset?path=photos", ".card img")


def run(ui: Interface, browser) -> None:
    write_long_run(ui.folder / "long")
    compare(ui, browser, "long", "/run?path=long", ".strip figure:first-child img")


def cpu_seconds(processes) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def training(ui: Interface, browser, copies: int = 10, turns: int = 12, seconds: float = 8) -> None:
    """One page's cost is less than a step's time varies, so several are open at once, and it is divided among them."""
    write_dataset(ui.folder / "cats", sample_dataset())
    quiet = {"preview_every": 10**6, "validate_every": 0, "save_every": 10**6}
    with ui.running(), ui.page(browser, "/runs") as first:
        pages = [first, *(first.context.new_page() for _ in range(copies - 1))]
        address = ui.post("/new/start", source="cats", model="starter", steps=10**6, **quiet)["go"]
        events = ui.folder / "runs/cats/events.jsonl"
        wait_until(lambda: events.exists() and '"step": 400,' in events.read_text(), "a full curve", 600, pause=1)
        server, windows, spent = [psutil.Process(ui.process.pid)], [], np.zeros(2)
        for is_open in [False, True] * turns + [False]:
            for page in pages:
                page.goto(address if is_open else "about:blank")
                time.sleep(0.3 * is_open)  # So that they do not all ask at once.
            time.sleep(1)  # Loading one is not keeping it open.
            chromium = [each for each in psutil.Process().children(recursive=True) if "chrom" in each.name()]
            used = partial(map, cpu_seconds, (server, chromium))
            started, before = time.time(), np.array([*used()])
            time.sleep(seconds)
            spent += (np.array([*used()]) - before) * is_open / (copies * turns * seconds)
            windows.append((started, time.time()))
        rows = map(json.loads, events.read_text().splitlines()[:-1])
        times = np.array([row["time"] for row in rows if row["kind"] == "metric"])
    paces = np.array([np.diff(times[(start < times) & (times < end)]).mean() for start, end in windows])
    slower = (paces[1::2] / ((paces[:-1:2] + paces[2::2]) / 2) - 1) / copies
    print(f"  a step takes {1000 * paces[::2].mean():.1f} ms with no page, on {psutil.cpu_count()} cores")
    print(f"  for each open page: {slower.mean():+.2%} ± {slower.std(ddof=1) / turns**0.5:.2%} (standard error)")
    print("  for each, the server takes {:.2%} of one core, and the browser {:.2%}".format(*spent))


def main() -> None:
    parts = {part.__name__: part for part in (dataset, run, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        for name in parser.parse_args().parts:
            with tempfile.TemporaryDirectory() as folder:
                print(name, flush=True)
                parts[name](Interface(Path(folder, "work")), browser)


if __name__ == "__main__":
    main()
