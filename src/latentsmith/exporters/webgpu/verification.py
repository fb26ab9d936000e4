"""Runs an export in a browser, and compares each stage with the results that PyTorch left in the folder."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from latentsmith.errors import UnfinishedError, some
from latentsmith.exporters.webgpu.browser import NoBrowserError, PageError, Tab, open_tab
from latentsmith.exporters.webgpu.manifest import FORMAT, VERIFICATION, WEIGHTS, Manifest, operations, read_manifest
from latentsmith.exporters.webgpu.server import serving
from latentsmith.runtime.files import write_atomically
from latentsmith.runtime.progress import note

Verdict = dict[str, Any]  # `verified`; `faults` if it ran and failed; `reason` if it did not run.
VARIANTS = ("register", "workgroup")
EMULATED_OPERATIONS = 3e10  # An emulator on two cores checks about this many in a minute, in both variants.
PATIENT_MINUTES = 3
CHECK = """async ({ weightsUrl, variant }) => {
  const model = await (await import("./latentsmith.js")).load("./", { weightsUrl, variant, cache: false });
  try { return await model.test(); } finally { model.dispose(); }
}"""
# How a machine fails that is too small: in the words of runtime/gpu.js, and of Playwright.
EXHAUSTED = ("There is not enough GPU memory", "The GPU device was lost", "Target crashed")


def verify_webgpu(folder: Path, *, slow: bool = False) -> Verdict:
    verdict = check_in_browser(folder, slow)
    if verdict["reason"]:  # It says nothing about the export, so an earlier verdict stands.
        raise UnfinishedError(f"{folder} is not verified: {verdict['reason']}.", verdict)
    record(folder, verdict)
    if verdict["faults"]:
        raise UnfinishedError(f"{folder} failed its check in the browser. {' '.join(verdict['faults'][:3])}", verdict)
    return verdict


def check_in_browser(folder: Path, slow: bool = False) -> Verdict:
    """Both variants of the kernels are run, since another device may choose either."""
    with ThreadPoolExecutor(1) as thread:  # Playwright refuses a thread that has an event loop, as a notebook's has.
        return thread.submit(_check, folder, read_manifest(folder), slow).result()


def _check(folder: Path, manifest: Manifest, slow: bool) -> Verdict:
    if missing := [name for name in manifest["files"] if not (folder / name).is_file()]:
        return failed(f"It lacks {some(missing, 3)}.")
    try:
        with serving(folder) as url, open_tab(url) as tab:
            minutes = operations(manifest) / EMULATED_OPERATIONS
            if tab.is_emulated and not slow and minutes > PATIENT_MINUTES:
                return not_verified(
                    f"the browser only emulates a GPU, and would take about {minutes:.0f} min "
                    "(verify it on a machine with a GPU, or wait for it with `latentsmith verify --slow`)"
                )
            note(f"Checking in {tab.browser}, on {tab.adapter}")
            stages = _run(tab, f"{WEIGHTS}/" if (folder / WEIGHTS).is_dir() else manifest["weightsUrl"])
    except NoBrowserError as error:
        return not_verified(str(error))
    except PageError as error:
        if str(error).startswith(EXHAUSTED):  # That is this machine's fault, and not the export's.
            return not_verified("this machine's GPU has too little memory for it, or was reset (verify it on another)")
        return failed(str(error))
    faults = [f"{each['fault']} (With the {each['variant']} kernels.)" for each in stages if each["fault"]]
    device = {"browser": tab.browser, "adapter": tab.adapter, "emulated": tab.is_emulated}
    return {"verified": not faults, "reason": None, "faults": faults, "stages": stages} | device


def _run(tab: Tab, weights_url: str) -> list[dict[str, Any]]:
    return [
        stage | {"variant": variant}
        for variant in VARIANTS
        for stage in tab.page.evaluate(CHECK, {"weightsUrl": weights_url, "variant": variant})
    ]


def failed(fault: str) -> Verdict:
    return {"verified": False, "reason": None, "faults": [fault], "stages": []}


def not_verified(reason: str) -> Verdict:
    return {"verified": False, "reason": reason, "faults": [], "stages": []}


def record(folder: Path, verdict: Verdict) -> None:
    write_atomically(folder / VERIFICATION, json.dumps({"format": FORMAT} | verdict, indent=2) + "\n")
