"""Dawn in Node on Mesa's software driver, which has float16, subgroups of 8, and subgroup matrices of 8 × 8 × 8.

Chromium passes that driver over for its own SwiftShader. LAVAPIPE_PREFIX names where it is installed, if not in .tools.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DAWN = ROOT / "node_modules/webgpu/index.js"
ANSWER = "answer: "  # As in lavapipe.js. Dawn prints lines of its own.


class ScriptError(Exception):
    pass


class Node:
    def __init__(self, process):
        self.process = process

    def evaluate(self, script, argument=None):
        """As Playwright's: an expression, or a function to call. The argument and the result are JSON."""
        print(json.dumps([script, argument]), file=self.process.stdin, flush=True)
        line = next((line for line in self.process.stdout if line.startswith(ANSWER)), None)
        answer = json.loads(line.removeprefix(ANSWER)) if line else {"error": f"Node ended with {self.process.wait()}"}
        if "error" in answer:
            raise ScriptError(answer["error"])
        return answer.get("result")


def environment():
    """In which Vulkan has only that driver."""
    prefix = Path(os.environ.get("LAVAPIPE_PREFIX", ROOT / ".tools"))
    driver = next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json"), None)
    if not (driver and DAWN.exists() and shutil.which("node")):
        reason = "needs Node, `make node_modules`, and Mesa's lavapipe in .tools, as .ci/run installs it"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return os.environ | {"VK_DRIVER_FILES": str(driver), "LD_LIBRARY_PATH": str(prefix / "lib")}


def naga_errors(shaders):
    """What Firefox's compiler says of each of some named shaders that it refuses."""
    program = [sys.executable, "-P", Path(__file__).with_name("naga.py")]
    options = {"env": environment(), "stdout": subprocess.PIPE, "encoding": "utf-8", "check": True}
    return json.loads(subprocess.run(program, input=json.dumps(shaders), **options).stdout)


@contextmanager
def lavapipe(folder, url):
    """Relative imports are found in `folder`, and relative addresses at `url`."""
    script = Path(__file__).with_suffix(".js").read_text("utf-8")
    with subprocess.Popen(
        ["node", "--input-type=module", "--eval", script, DAWN.as_uri(), url],
        cwd=folder,
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
    ) as process:
        try:
            yield Node(process)
        finally:
            process.kill()  # With Dawn loaded, it may never end by itself.
