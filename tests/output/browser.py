"""Chromium and WebKit, driven through plain WebDriver."""

import base64
import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

PROGRAMS = {"chromium": ("chromedriver", "chromium"), "webkit": ("WebKitWebDriver", "Xvfb")}
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-component-update",
    "--hide-scrollbars",
]
PATIENCE_SECONDS = 120
KEYS = {
    "Enter": "\ue007",
    "PageUp": "\ue00e",
    "PageDown": "\ue00f",
    "End": "\ue010",
    "ArrowDown": "\ue015",
}
# This goes before a page's security policy, which would refuse it and which reports any load.
RECORDER = """<script>
const problems = (window.problems = []);
for (const type of ["error", "unhandledrejection", "securitypolicyviolation"])
  addEventListener(type, (e) => problems.push(`${type}: ${e.message ?? e.reason ?? e.blockedURI}`));
</script>"""


def missing_programs(engine):
    return [program for program in PROGRAMS[engine] if not shutil.which(program)]


def wait_until(condition, failure):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, failure
        time.sleep(0.02)


class Browser(ExitStack):
    """One window of an engine in PROGRAMS, which keeps its files in `folder`."""

    def __init__(self, engine, folder):
        super().__init__()
        self.engine, self._folder, self._session, self._pages = engine, folder, "/session", 0

    def __enter__(self):
        try:
            self._launch()
        except BaseException:
            self.close()
            raise
        return self

    def _launch(self):
        environment = os.environ | {"HOME": str(self._folder)}
        if self.engine == "chromium":
            # Chromium refuses to start its sandbox as root.
            sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
            capabilities = {"goog:chromeOptions": {"args": CHROMIUM_FLAGS + sandbox}}
        else:
            screen = self._start("Xvfb", "-displayfd", "1", stdout=subprocess.PIPE, text=True)
            environment |= {
                "DISPLAY": f":{screen.stdout.readline().strip()}",
                "WEBKIT_DISABLE_COMPOSITING_MODE": "1",  # there is no GPU
            }
            capabilities = {}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._start(PROGRAMS[self.engine][0], f"--port={self._port}", env=environment)
        wait_until(self._is_listening, "the driver does not start")
        self._session += (
            "/" + self.call("", capabilities={"alwaysMatch": capabilities})["sessionId"]
        )
        self.callback(self.call, "", "DELETE")
        self.call("/window/rect", width=1280, height=1024)

    def _start(self, *command, stdout=subprocess.DEVNULL, **options):
        process = subprocess.Popen(command, stdout=stdout, stderr=subprocess.DEVNULL, **options)
        self.enter_context(process)
        self.callback(process.terminate)
        return process

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def call(self, command, method="POST", **parameters):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, PATIENCE_SECONDS)
        body = json.dumps(parameters) if method == "POST" else None
        connection.request(method, self._session + command, body)
        with connection.getresponse() as reply:
            value = json.load(reply)["value"]
        connection.close()
        assert reply.status == 200, value
        return value

    def open(self, page, width=1100, height=800, scheme="light", media="screen", fragment=""):
        """Show a page in a frame of that size, since WebKit's window cannot be a phone's."""
        if self.engine == "chromium":
            features = [{"name": "prefers-color-scheme", "value": scheme}]
            emulated = {"media": media, "features": features}
            self.call("/goog/cdp/execute", cmd="Emulation.setEmulatedMedia", params=emulated)
        # A new name each time keeps the browser from showing a page that it remembers.
        self._pages += 1
        self._page, frame = (self._folder / f"{n}-{self._pages}.html" for n in ("page", "frame"))
        self._page.write_text(page.replace("<head>", f"<head>{RECORDER}", 1))
        frame.write_text(
            f'<body style="margin: 0"><iframe src="{self._page.name}{fragment}"'
            f' width="{width}" height="{height}" style="border: 0"></iframe>'
        )
        self.call("/url", url=frame.as_uri())
        self.call("/frame", id=0)
        wait_until(
            lambda: self.evaluate("focus(), !document.querySelector('#waiting')"), "no tasks"
        )

    def evaluate(self, expression):
        return self.call("/execute/sync", script=f"return ({expression})", args=[])

    def each(self, selector, expression="e.innerText?.trim()"):
        """`expression` for each element `e` that is selected and shown."""
        shown = f"[...document.querySelectorAll({selector!r})].filter(e => e.checkVisibility())"
        return self.evaluate(f"{shown}.map(e => {expression})")

    def click(self, selector):
        (element,) = self.call("/element", using="css selector", value=selector).values()
        self.call(f"/element/{element}/click")

    def type(self, selector, text):
        """Put text in place of what a box holds, all at once as if it were pasted."""
        announce = "e.dispatchEvent(new Event('input', {bubbles: true}))"
        assert self.each(selector, f"(e.focus(), e.value = {json.dumps(text)}, {announce})")

    def press(self, *keys):
        actions = [
            {"type": step, "value": KEYS.get(key, key)}
            for key in keys
            for step in ("keyDown", "keyUp")
        ]
        self.call("/actions", actions=[{"type": "key", "id": "keyboard", "actions": actions}])

    def wait_for(self, selector):
        wait_until(lambda: self.each(selector, "1"), f"{selector} does not appear")

    def pdf(self):
        """Leave the frame, and print the page."""
        self.call("/url", url=self._page.as_uri())
        return base64.b64decode(self.call("/print"))
