"""Obtains a Chromium for the tests, unless there is one: from apt where that is allowed, or else from Playwright."""

import os
import shutil
import subprocess
import sys

from playwright.sync_api import sync_playwright

from latentsmith.exporters.webgpu.browser import NoBrowserError, find_browser


def has_browser() -> bool:
    with sync_playwright() as playwright:
        try:
            return bool(find_browser(playwright))
        except NoBrowserError:
            return False


def main() -> None:
    ways = [[[sys.executable, "-m", "playwright", "install", "--no-shell", "chromium"]]]
    if shutil.which("apt-get") and os.geteuid() == 0:
        ways.insert(0, [["apt-get", "update", "-qq"], ["apt-get", "install", "-y", "-qq", "chromium"]])
    for commands in ways:
        if has_browser():
            return
        for command in commands:
            print(*command, flush=True)
            subprocess.run(command, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}, stdout=subprocess.DEVNULL)
    if not has_browser():
        print("No Chromium could be obtained, so the browser tests will be skipped, or will fail if CI is set.")


if __name__ == "__main__":
    main()
