"""Runs a function of engines.js in Chromium or in Node, on files in a work folder."""

import json
import shutil
import subprocess
from pathlib import Path

import psutil
from peers import fetch_javascript

from latentsmith.exporters.webgpu.browser import open_tab
from latentsmith.exporters.webgpu.server import serving

HERE = Path(__file__).parent


def prepare(work):
    fetch_javascript(work)
    for name in ("engines.js", "node.js"):
        shutil.copyfile(HERE / name, work / name)


def in_node(work, function, **options):
    with serving(work) as url:
        given = json.dumps({"folder": url, "modules": f"{work.resolve().as_uri()}/"} | options)
        program = shutil.which("node", path=work.resolve()) or "node"
        with subprocess.Popen([program, "node.js", function, given], cwd=work, stdout=subprocess.PIPE) as node:
            result = next((line for line in node.stdout if line.startswith(b"{")), None)
            node.kill()  # With Dawn loaded, it may never end by itself.
    if result is None:
        raise RuntimeError(f"Node ended with {node.returncode}, and no result.")
    return json.loads(result)


def in_chromium(work, function, **options):
    with serving(work) as url, open_tab(f"{url}site/") as tab:
        tab.page.expose_function("cpuSeconds", _children_seconds)
        call = f"async (options) => (await import('{url}engines.js')).{function}(options, cpuSeconds)"
        return tab.page.evaluate(call, {"folder": url, "modules": url} | options)


def _children_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


HOSTS = {"chromium": in_chromium, "node": in_node}
