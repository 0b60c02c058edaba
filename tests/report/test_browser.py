"""Every kind of report, opened in headless Chromium."""

import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

import helpers

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
RECORDS = sorted(
    record
    for name in ("audit.json", "comparison.json", "domains.json")
    for record in (helpers.TESTS / "fixtures").glob(f"*/{name}")
)
PHONE, PAPER = 360, 700  # CSS pixels; A4 leaves 703 within its margins
OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
HIDDEN = "[...document.querySelectorAll('td, dd')].some(e => !e.checkVisibility())"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if CHROMIUM is None:
        pytest.skip("needs chromium on PATH")
    driver = pytest.importorskip("playwright.sync_api")
    with driver.sync_playwright() as playwright:
        browser = playwright.chromium.launch_persistent_context(
            tmp_path_factory.mktemp("profile"),
            executable_path=CHROMIUM,
            args=FLAGS,
            # Chromium refuses to start as root with its sandbox.
            chromium_sandbox=not (hasattr(os, "geteuid") and os.geteuid() == 0),
            offline=True,
        )
        yield browser.pages[0]
        browser.close()


def faults(tab, file):
    """What is wrong with a page, on a phone and in print."""
    found, address = set(), file.resolve().as_uri()
    listeners = {
        "console": lambda message: found.add(f"console: {message.text}"),
        "pageerror": lambda error: found.add(f"console: {error}"),
        "request": lambda request: found.add(f"request: {request.url}"),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.emulate_media(media="print")
    tab.set_viewport_size({"width": PAPER, "height": 800})
    tab.goto(address)
    if tab.evaluate(HIDDEN):
        found.add("hidden in print")
    if tab.evaluate(OVERFLOW) > 0:
        found.add("overflow in print")
    tab.emulate_media(media="screen")
    tab.set_viewport_size({"width": PHONE, "height": 800})
    tab.evaluate("document.querySelectorAll('details').forEach(e => e.open = true)")
    if tab.evaluate(OVERFLOW) > 0:
        found.add("overflow on a phone")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    return sorted(found - {f"request: {address}"})


def redrawn(record):
    """With long paths for the model and the data, which have nowhere to break."""
    folder = Path(shutil.copytree(record.parent, record.parent.name))
    text = record.read_text("utf-8").replace('"source": "', '"source": "' + "folder_" * 20)
    (folder / record.name).write_text(text, "utf-8")
    assert helpers.command("report", folder).exit_code == 0
    return folder / "report.html"


def test_every_kind_of_report_is_silent_self_contained_and_fits(tab):
    pages = {record.parent.name: redrawn(record) for record in RECORDS}
    assert {name.partition("-")[0] for name in pages} == {"audit", "comparison", "domains", "scan"}
    every = ["audit-v1-every-probe", shutil.copytree("audit-v1-every-probe", "again")]
    assert helpers.command("compare", *every, "--out", "wide").exit_code == 0
    pages["a comparison on every probe"] = Path("wide/report.html")
    assert {name: found for name, page in pages.items() if (found := faults(tab, page))} == {}


def test_each_fault_is_noticed(tab):
    Image.new("RGB", (1, 1)).save("beside.png")
    page, image = Path("page.html"), '<img src="beside.png">'
    report = redrawn(helpers.TESTS / "fixtures/domains-v1/domains.json").read_text("utf-8")
    for content, fault in (
        (image, f"request: {Path('beside.png').resolve().as_uri()}"),
        (report.replace("<main>", f"<main>{image}"), "Content Security Policy"),
        ("<script>throw Error('broken')</script>", "console: broken"),
        ('<p style="width: 400px">wide</p>', "overflow on a phone"),
        ('<p style="width: 800px">wider</p>', "overflow in print"),
        ("<details><dl><dd>folded</dd></dl></details>", "hidden in print"),
    ):
        page.write_text(f"<!doctype html>{content}", "utf-8")
        assert fault in " ".join(faults(tab, page))
