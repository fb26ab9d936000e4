"""Runs an export in a browser, and compares each stage with the results that PyTorch left in the folder."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import Any

from latentsmith.errors import LatentsmithError, some
from latentsmith.events.jobs import note, stage
from latentsmith.exporters.common.verdict import Verdict
from latentsmith.exporters.webgpu.browser import NoBrowserError, PageError, open_tab
from latentsmith.exporters.webgpu.folder import VERDICT_FILE, damage, edited, has_own_weights
from latentsmith.exporters.webgpu.manifest import FORMAT, VERIFICATION, WEIGHTS, WebManifest, read_manifest
from latentsmith.exporters.webgpu.server import serving
from latentsmith.redaction import redacted, shareable

VARIANTS = ("register", "workgroup")  # Of format 1, whose module cannot be asked for all that it has.
EMULATED_OPERATIONS = 3e10  # An emulator on two cores checks about this many in a minute, in all its variants.
PATIENT_MINUTES = 3
# An export is run by its own JavaScript, which may be older than this, so only the public module is called.
CHECK = """async ({ weightsUrl, tests }) => {
  const { load } = await import("./latentsmith.js");
  const model = await load("./", { weightsUrl, cache: false, memory: "high" });
  const checks = [];
  for (const test of tests) {
    for (const check of await model.test(test)) checks.push({ variant: test.variant, ...check });
  }
  const passedOver = model.tuning?.().passedOver ?? [];
  model.dispose();
  return [checks, passedOver];
}"""


def verify_webgpu(folder: Path, slow: bool) -> Verdict:
    manifest = read_manifest(folder)
    if fault := damage(folder, manifest):
        verdict = Verdict.of(fault)
    else:
        if own := edited(folder, manifest):
            note(f"Edits to the page are not checked: {some(own)}.")
        verdict = check_in_browser(folder, slow)
    try:
        if not verdict.reason:  # A check that did not run says nothing about the export, so an earlier verdict stands.
            record(folder, verdict)
    except LatentsmithError as error:
        note(f"The verdict is not recorded in the export. {error}")
    return verdict


@stage("Checking")
def check_in_browser(folder: Path, slow: bool = False) -> Verdict:
    """Every precision and variant that this device offers is run, since another device may choose any."""
    with ThreadPoolExecutor(1) as thread:  # Playwright refuses a thread that has an event loop, as a notebook's has.
        return thread.submit(copy_context().run, _check, folder, read_manifest(folder), slow).result()


def _check(folder: Path, manifest: WebManifest, slow: bool) -> Verdict:
    weights_url = f"{WEIGHTS}/" if has_own_weights(folder, manifest) else manifest.weights_url
    tests = [{"variant": each} for each in VARIANTS] if manifest.format == 1 else [{"exhaustive": True}]
    minutes = sum(each.cost for each in manifest.stages) / EMULATED_OPERATIONS
    try:
        with serving(folder) as url, open_tab(url) as tab:
            if tab.is_emulated and not slow and minutes > PATIENT_MINUTES:
                return Verdict.of(
                    reason=f"the browser only emulates a GPU, and would take about {minutes:.0f} min "
                    "(verify it on a machine with a GPU, or wait for it with `latentsmith verify --slow`)"
                )
            note(f"Checking in {tab.browser}, on {tab.adapter}")
            stages, passed_over = tab.call(CHECK, {"weightsUrl": weights_url, "tests": tests})
    except NoBrowserError as error:
        return Verdict.of(reason=str(error))
    except PageError as error:
        if error.code in ("out-of-memory", "device-lost"):  # That is this machine's fault, and not the export's.
            return Verdict.of(reason="this machine's GPU has too little memory, or was reset (verify it on another)")
        return Verdict.of(str(error))
    if manifest.format > 1 and all(each.get("precision") != "float16" for each in stages):
        note("Only float32 was checked here. A device with float16 checks that for itself, before it uses it.")
    if passed_over:
        note(f"{passed_over[0]['reason']} It is experimental, and this browser will not use it.")
    faults = [_fault(each) for each in stages if each["fault"]]
    return Verdict.of(*faults, stages=stages, browser=tab.browser, adapter=tab.adapter, emulated=tab.is_emulated)


def _fault(check: dict[str, Any]) -> str:
    return f"{check['fault']} (With the {check['variant']} kernels.)" if check["variant"] else str(check["fault"])


def record(folder: Path, verdict: Verdict) -> None:
    VERDICT_FILE.write_json(folder / VERIFICATION, {"format": FORMAT} | redacted(verdict.model_dump(), shareable))
