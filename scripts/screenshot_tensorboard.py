"""Serve a log folder with TensorBoard, and photograph a tab of it in headless Chromium.

python scripts/screenshot_tensorboard.py demo_logs docs/tensorboard.png [--tab custom_scalars]
"""

import argparse
import shutil

from playwright.sync_api import sync_playwright
from tensorboard.program import TensorBoard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("logdir")
parser.add_argument("picture")
parser.add_argument("--tab", default="custom_scalars")
parser.add_argument("--height", type=int, default=520)
options = parser.parse_args()

chromium = shutil.which("chromium") or parser.error("chromium is not on the PATH")
server = TensorBoard()
server.configure(logdir=options.logdir, host="127.0.0.1", port=0)
url = server.launch()

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=chromium)
    page = browser.new_page(viewport={"width": 1460, "height": options.height})
    page.goto(f"{url}?smoothing=0#{options.tab}&_smoothingWeight=0")
    page.wait_for_timeout(8000)
    page.screenshot(path=options.picture)
    browser.close()
