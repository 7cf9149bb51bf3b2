"""Headless Chromium, driven through its DevTools pipe."""

import base64
import fcntl
import json
import os
import select
import subprocess
import time

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
]
PATIENCE_SECONDS = 120


class Browser:
    """One tab. `events` are those since the last `open`."""

    def __init__(self, program, profile):
        commands, self._commands = os.pipe()
        self._replies, replies = os.pipe()

        def as_descriptors_3_and_4():
            moved = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 5) for end in (commands, replies)]
            for number, end in enumerate(moved, 3):
                os.dup2(end, number)

        # Chromium refuses to start its sandbox as root.
        sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []
        self._process = subprocess.Popen(
            [program, *FLAGS, *sandbox, f"--user-data-dir={profile}"],
            preexec_fn=as_descriptors_3_and_4,
            close_fds=False,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        os.close(commands)
        os.close(replies)
        self._unread, self._session, self.events = b"", {}, []
        tab = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def close(self):
        self._process.terminate()
        self._process.wait()
        os.close(self._commands)
        os.close(self._replies)

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self._session}
        os.write(self._commands, json.dumps(message).encode() + b"\0")
        while "id" not in (reply := self._receive()):
            self.events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, path, width=1100, scheme="light", media="screen", fragment=""):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", media=media, features=features)
        # A URL that differs from the last only in its fragment would load nothing.
        self._load("about:blank")
        self._load(path.as_uri() + fragment)

    def _load(self, url):
        self.events = []
        self.call("Page.navigate", url=url)
        while not self.seen("Page.loadEventFired"):
            self.events.append(self._receive())

    def seen(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def each(self, selector, expression="e.innerText"):
        """`expression` for each element `e` that is selected and shown."""
        shown = f"[...document.querySelectorAll({selector!r})].filter(e => e.checkVisibility())"
        return self.evaluate(f"{shown}.map(e => {expression})")

    def type(self, selector, text):
        self.evaluate(f"(e => (e.focus(), e.select()))(document.querySelector({selector!r}))")
        self.call("Input.insertText", text=text)

    def press(self, *keys):
        for key in keys:
            text = {"text": "\r"} if key == "Enter" else {"text": key} if len(key) == 1 else {}
            self.call("Input.dispatchKeyEvent", type="keyDown", key=key, **text)
            self.call("Input.dispatchKeyEvent", type="keyUp", key=key)

    def wait_for(self, selector):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self.each(selector, "1"):
            assert time.monotonic() < deadline, f"{selector} does not appear"
            time.sleep(0.02)

    def pdf(self):
        return base64.b64decode(self.call("Page.printToPDF")["data"])

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._replies], [], [], PATIENCE_SECONDS)[0], "Chromium hangs"
            data = os.read(self._replies, 1 << 20)
            assert data, "Chromium has ended"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
