#!/usr/bin/env bash
# Installs latentsmith with no extras into a new environment outside the checkout, and runs its demo there.
#
#   scripts/check_install.sh wheel   from a wheel, built from the source distribution
#   scripts/check_install.sh git     from a git+file:// URL, so of what is committed
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export XDG_CACHE_HOME="$work/cache" HF_HUB_OFFLINE=1

case "${1:-}" in
  wheel)
    "$checkout/.venv/bin/python" -m build --outdir dist --quiet "$checkout"
    package=$(echo dist/*.whl)
    ;;
  git) package="git+file://$checkout" ;;
  *) echo "Usage: $0 wheel|git" >&2 && exit 2 ;;
esac
"$checkout/.venv/bin/python" -m venv env
env/bin/python -m pip install --quiet --no-compile --constraint "$checkout/constraints.txt" "$package"

# The demo caches, trains, samples and exports to WebGPU.
env/bin/latentsmith demo --no-serve --json >demo.json 2> >(tee demo.log >&2)
env/bin/latentsmith check latentsmith-demo/cats --model starter --report sheet.html
env/bin/python - <<'PYTHON'
import json, pathlib, re

summary = json.loads(pathlib.Path("demo.json").read_text())
assert summary["before"] == 0 and summary["after"] >= 3, summary
assert all(pathlib.Path(summary["site"], name).exists() for name in ("index.html", "latentsmith.js")), summary
assert not re.search(r"Warning|Traceback|\[transformers\]", pathlib.Path("demo.log").read_text()), "a library spoke"
PYTHON

# Its web interface shows that run, and starts a job.
env/bin/latentsmith ui latentsmith-demo --no-open --port 0 --json >ui.json &
trap 'kill $! && wait $! || true; rm -rf "$work"' EXIT
env/bin/python - <<'PYTHON'
import json, pathlib, re, time, urllib.request

for _ in range(600):
    if printed := pathlib.Path("ui.json").read_text():
        break
    time.sleep(0.1)
link = json.loads(printed)["url"]
browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor(), urllib.request.ProxyHandler({}))


def read(address):
    return browser.open(link.partition("/?")[0] + address).read().decode(errors="replace")


browser.open(link)
page = read("/run?path=run")
assert "Finished" in page and "Recommended" in page, page
assert all(read(address) for address in re.findall(r'"(/static/[^"]+)"', page))
assert ">starter</option>" in read("/new"), "the job that lists the models failed"
PYTHON
echo "The $1 installation works."
