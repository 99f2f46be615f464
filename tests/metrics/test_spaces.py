"""The pages of the metric Spaces."""

import contextlib
import importlib.util
import re
import shutil
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
from huggingface_hub import SpaceCard

from fgr_accel import __version__, metrics
from fgr_accel.metrics.space_page import EXAMPLE_BINS, PAGES, compute
from tests.helpers import ENVIRONMENT, ROOT

every_space = pytest.mark.parametrize("name", ["ece", "ace", "tpcr"])


def folder_of(name):
    return Path(metrics.module_path(name)).parent


def answer_in_the_card(name):
    value = re.search(rf'"{name}": ([\d.]+)', (folder_of(name) / "README.md").read_text(encoding="utf-8"))[1]
    return f"{name.upper()} = {value}"


@every_space
def test_a_space_asks_for_what_the_package_needs(name):
    settings = SpaceCard.load(folder_of(name) / "README.md").data
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert f">={settings.python_version}" == project["requires-python"]
    assert settings.sdk_version == SpaceCard.load(folder_of("ece") / "README.md").data.sdk_version is not None
    lines = (folder_of(name) / "requirements.txt").read_text().splitlines()
    wheel = f"https://huggingface.co/spaces/OWNER/{name}/resolve/main/fgr_accel-{__version__}-py3-none-any.whl"
    assert [line for line in lines if not line.startswith("#")] == [wheel]


@every_space
def test_the_page_starts_with_the_example_of_the_card(name):
    first, second = PAGES[name].fields
    assert compute(name, first.example, second.example, False, EXAMPLE_BINS) == answer_in_the_card(name)


@pytest.mark.parametrize(
    ("first", "second", "from_logits", "bins", "shown"),
    [
        ("[0.25, 0.75],\n\n[0.25; 0.75]", "1\n0\n", False, 15, "ECE = 0.25"),
        ("0.75\n0.75", "1\n0", False, 15, "ECE = 0.25"),
        ("3\t3\n-1 -1", "0\n0", True, 15, "ECE = 0.5"),
        ("0.5 0.5\ncat", "0\n1", False, 15, "Line 2 of Predictions"),
        ("0.5 0.5\n1", "0\n1", False, 15, "differ in length"),
        ("3 1", "0", False, 15, "not probabilities"),
        ("0.5 0.5", "2", False, 15, "out of range"),
        ("0.5 0.5", "0", False, None, "bins must be"),
        ("", "", False, 15, "at least one row"),
        pytest.param("1 " * 1_000_001, "0", False, 15, "over 2,000,000 characters", id="too long"),
    ],
)
def test_typed_input_gives_the_value_or_a_reason(first, second, from_logits, bins, shown):
    assert shown in compute("ece", first, second, from_logits, bins)


@contextlib.contextmanager
def serving(name, scratch):
    """Runs a copy of the Space's folder as the Hub does, and yields its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = {"GRADIO_SERVER_NAME": "127.0.0.1", "GRADIO_SERVER_PORT": str(port), "GRADIO_ANALYTICS_ENABLED": "False"}
    folder = shutil.copytree(folder_of(name), scratch / name)
    with subprocess.Popen([sys.executable, "app.py"], cwd=folder, env=ENVIRONMENT | settings) as server:
        try:
            deadline = time.monotonic() + 300
            while not is_listening(port):
                assert server.poll() is None, "The Space stopped."
                assert time.monotonic() < deadline, "The Space did not start."
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("gradio", "playwright"))), reason="it needs `pip install gradio playwright`"
)
@every_space
def test_the_page_computes_in_a_browser(name, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    with serving(name, tmp_path) as address, sync_playwright() as playwright:
        # The page must work without fonts or scripts from elsewhere.
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        page.set_default_timeout(120_000)
        page.goto(address)
        page.get_by_role("button", name="Compute").click()
        expect(page.get_by_label("Result")).to_have_value(answer_in_the_card(name), timeout=60_000)
        expect(page.get_by_role("heading", name="Limits")).to_be_visible()
        page.screenshot(path=tmp_path / f"{name}.png", full_page=True)
        page.get_by_role("textbox").first.fill("<b>cat</b>")
        page.get_by_role("button", name="Compute").click()
        expect(page.get_by_label("Result")).to_have_value(re.compile("^Error: Line 1 of"), timeout=60_000)
