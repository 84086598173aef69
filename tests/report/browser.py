"""Open a page in Chromium, and run a script in it."""

import html
import json
import re
import shutil
import subprocess

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

_WATCH = """<script>
window.problems = [];
addEventListener("error", (event) => problems.push(event.message ?? "a resource failed"), true);
addEventListener("securitypolicyviolation", (event) => problems.push(event.violatedDirective));
const all = (selector) => [...document.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);
const wait = (time) => new Promise((resolve) => setTimeout(resolve, time));
</script>"""

_PROBE = """<script>
addEventListener("load", async () => {
  const value = await (async () => { %s })().catch((error) => problems.push(String(error)));
  document.documentElement.dataset.result = JSON.stringify({ value, problems });
});
</script>"""


def inspect(page, script, width=1100):
    """What `script` returns once the page has loaded. Any error in the page fails the test."""
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed.")
    probed = page.with_name("probed.html")
    source = page.read_text(encoding="utf-8").replace("<title>", _WATCH + "<title>", 1)
    probed.write_text(source + _PROBE % script, encoding="utf-8")
    command = [
        CHROMIUM,
        "--headless",
        "--no-sandbox",  # It cannot start as root with one, and containers run as root.
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--disable-component-update",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={page.with_name('profile')}",
        f"--window-size={width},900",
        "--virtual-time-budget=20000",
        "--dump-dom",
        probed.as_uri(),
    ]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180, check=True)
    found = re.search(r'<html [^>]*?data-result="([^"]*)"', done.stdout)
    assert found, done.stderr
    result = json.loads(html.unescape(found[1]))
    assert result["problems"] == []
    return result["value"]
