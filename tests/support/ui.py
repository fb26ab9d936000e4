"""A real `latentsmith ui` on loopback, with plain requests to it and pages of it in a browser."""

import http.client
import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import psutil
from playwright.sync_api import Expect

from support.servers import free_ports

PATIENCE = 120_000  # Milliseconds. Each job imports torch, and the machine may be busy.
expect = Expect()  # Other tests set the patience of the shared one.
expect.set_options(timeout=PATIENCE)


class Interface:
    """Its cache is beside its folder. It keeps its port when it is started again."""

    def __init__(self, folder, *flags, env=(), program=(sys.executable, "-m", "latentsmith")):
        self.folder, self.flags, self.program, [self.port] = folder, flags, program, free_ports(1)
        self.env = os.environ | {"XDG_CACHE_HOME": str(folder.parent / "cache")} | dict(env)
        self.log = folder.parent / "server.log"
        folder.mkdir(parents=True, exist_ok=True)

    def start(self, *flags):
        command = [*self.program, "ui", self.folder, "--port", self.port, "--no-open", "--json", *self.flags, *flags]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(list(map(str, command)), env=self.env, stdout=subprocess.PIPE, stderr=log)
        with self.process.stdout as printed:
            self.link = json.loads(printed.readline())["url"]
        self.url, self.token = self.link.split("/?token=")
        self.cookie = self.ask("GET", f"/?token={self.token}", cookie="").headers["set-cookie"].partition(";")[0]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def jobs(self, task=None):
        """The processes of those that live."""
        found = []
        for file in sorted(self.folder.glob(".latentsmith/jobs/*/pid")):
            with suppress(psutil.Error, OSError, ValueError):
                process, spec = (
                    psutil.Process(int(file.read_text())),
                    json.loads(file.with_name("job.json").read_text()),
                )
                found += [process] * (str(file.parent) in process.cmdline() and task in (None, spec["task"]))
        return found

    def ask(self, method, address, body=None, **headers):
        usual = {"cookie": getattr(self, "cookie", "")} | ({} if method == "GET" else {"origin": self.url})
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=PATIENCE / 1000)
        sent = {name.replace("_", "-"): value for name, value in (usual | headers).items() if value}
        connection.request(method, address, body, sent)
        with connection.getresponse() as response:
            data = response.read()
        connection.close()
        return SimpleNamespace(
            status=response.status, headers=response.headers, data=data, text=data.decode(errors="replace")
        )

    def get(self, address, /, **query):
        return self.ask("GET", f"{address}?{urlencode(query)}")

    def post(self, address, /, **form):
        return json.loads(self.ask("POST", address, urlencode(form)).text)

    def put(self, folder, name, data, address="/datasets/file", **headers):
        return json.loads(
            self.ask("PUT", f"{address}?{urlencode({'folder': folder, 'name': name})}", data, **headers).text
        )

    def has_torch(self):
        return any("libtorch" in each.path for each in psutil.Process(self.process.pid).memory_maps())

    @contextmanager
    def running(self):
        self.start()
        try:
            yield self
        finally:
            self.kill()
            for job in self.jobs():
                with suppress(psutil.Error):
                    for each in (*job.children(recursive=True), job):
                        each.kill()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    @contextmanager
    def page(self, browser, address="/", width=1280, **options):
        """It fails if a script throws, if the page's policy is broken, or if anything is asked of another host."""
        context = browser.new_context(viewport={"width": width, "height": 800}, base_url=self.url, **options)
        context.set_default_timeout(PATIENCE)
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda asked: asked.url.startswith((self.url, "data:", "blob:")) or faults.append(asked.url))
        page.on("dialog", lambda dialog: dialog.accept())
        try:
            page.goto(f"{address}{'&' if '?' in address else '?'}token={self.token}")
            yield page
        finally:
            context.close()
        assert faults == []


def hurry(page):
    """Have it look again twice a second, so that a run which is waiting to be stopped takes fewer steps."""
    page.add_init_script("{ const after = setTimeout; setTimeout = (act, wait) => after(act, Math.min(wait, 500)); }")
    page.reload()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("main").get_by_role("link", name=name, exact=True).click()


def set_settings(page, **values):
    """Each is unfolded first."""
    for name, value in values.items():
        field = page.locator(f"#field-{name}")
        if not field.is_visible():
            page.locator("details", has=field).locator("summary").click()
        field.fill(str(value))
