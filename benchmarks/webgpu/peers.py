"""Fetch Dawn, onnxruntime-web and tinygrad into WORK, which can then be copied to a machine with no network.

    python benchmarks/webgpu/peers.py WORK [--python 3.12] [--with-node]

`speed.py` does this itself where they are missing. The other machine must have this one's system and processor.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

NPM = ("onnxruntime-web@1.31.1", "webgpu@0.6.2")
WHEELS = ("onnx==1.24.0", "onnxscript==0.7.2", "onnx-ir==1.2.0", "ml-dtypes==0.7.0", "protobuf")
WHEELS += ("tinygrad==0.14.0", "dawn-python==0.3.0")
IS_ARM = platform.machine().lower() in ("arm64", "aarch64")
DAWN_NODE = "darwin-universal" if sys.platform == "darwin" else f"{sys.platform}-{'arm64' if IS_ARM else 'x64'}"
DAWN_LIBRARY = {
    "linux": f"libwebgpu_dawn_{'aarch64' if IS_ARM else 'x86_64'}.so",
    "darwin": f"libwebgpu_dawn_{'arm64' if IS_ARM else 'x86_64'}.dylib",
    "win32": "libwebgpu_dawn.dll",
}[sys.platform]


def fetch_javascript(work):
    if (modules := work / "node_modules").exists():
        return
    work.mkdir(parents=True, exist_ok=True)
    (work / "package.json").write_text('{"type": "module"}')
    subprocess.run([shutil.which("npm"), "install", "--ignore-scripts", "--no-save", *NPM], cwd=work, check=True)
    keep_only(modules, "webgpu", "onnxruntime-web")
    keep_only(modules / "webgpu/dist", DAWN_NODE)
    keep_only(modules / "onnxruntime-web/dist", "ort.webgpu.mjs", "*.asyncify.*")


def fetch_python(work, version=None):
    if (work / "python").exists():
        return
    flags = ["--no-deps", "--no-compile", "--only-binary=:all:", *(["--python-version", version] if version else [])]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--target", work / "python", *flags, *WHEELS], check=True
    )
    keep_only(work / "python/pydawn/lib", DAWN_LIBRARY)


def keep_only(folder, *patterns):
    """Most of each package is for other systems."""
    for path in folder.iterdir():
        if not any(map(path.match, patterns)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def use_python(work):
    """In this process, and in those that it starts."""
    fetch_python(work)
    sys.path.append(folder := str(work.resolve() / "python"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))
    os.environ["WEBGPU_PATH"] = str(Path(folder, "pydawn/lib", DAWN_LIBRARY))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--python", help="the other machine's version, if it is not this one's")
    parser.add_argument("--with-node", action="store_true", help="copy this machine's Node too")
    options = parser.parse_args()
    fetch_javascript(options.work)
    fetch_python(options.work, options.python)
    if options.with_node:
        shutil.copy(shutil.which("node"), options.work)


if __name__ == "__main__":
    main()
