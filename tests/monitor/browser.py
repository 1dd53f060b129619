"""Headless Chromium from PATH, which can look up no name and so reaches only loopback."""

import os
import shutil

from selenium import webdriver

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


def chromium(profile):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert program and driver, "these tests need chromium and chromedriver on PATH (Debian: chromium, chromium-driver)"
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in (*_FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def resize(browser, width, height=800):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def is_whole(browser, element):
    """All its text is within its box, and that is within the width of the window and of its table's scroller."""
    script = """const [element] = arguments;
        const limit = Math.min(innerWidth, element.closest(".table")?.getBoundingClientRect().right ?? Infinity);
        return element.scrollWidth <= element.clientWidth && element.getBoundingClientRect().right <= limit + 1"""
    return browser.execute_script(script, element)
