import json
import os
import secrets
import socket
import subprocess
import sys
import time

import pytest


class Lab:
    """Real JupyterLab, started as a user would, in a real browser."""

    def __init__(self, page, folder):
        self.page, self.folder = page, folder
        self.console_errors = []
        page.on("pageerror", lambda error: self.console_errors.append(str(error)))

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, args]) => void window.jupyterapp.commands.execute(name, args)", [name, arguments]
        )

    def wait_for_kernel(self):
        idle = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        self.page.wait_for_function(idle)

    def heatmap_values(self):
        cells = self.page.evaluate("document.querySelector('.gw-plot .js-plotly-plot')?.data?.[1]?.z ?? []")
        return [value for row in cells for value in row if value is not None]


@pytest.fixture
def lab(tmp_path, tool):
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    chromium, token, port = tool("chromium"), secrets.token_hex(8), _free_port()
    settings = tmp_path / "settings" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text(json.dumps({"fetchNews": "false"}))
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    environment = os.environ | {
        name: str(tmp_path / name) for name in [*folders, "IPYTHONDIR", "GEMM_WORKBENCH_DB"]
    }
    environment |= {"JUPYTERLAB_SETTINGS_DIR": str(tmp_path / "settings"), "CUDA_VISIBLE_DEVICES": ""}
    options = [
        "--ip=127.0.0.1",
        f"--port={port}",
        "--ServerApp.port_retries=0",
        f"--IdentityProvider.token={token}",
    ]
    options += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
    command = [sys.executable, "-m", "workbench", "lab", tmp_path / "lab", "--no-browser", "--", *options]
    with (tmp_path / "lab.log").open("w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        _wait_for_port(port, server)
        with playwright.sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=chromium)
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            page.set_default_timeout(120_000)
            opened = Lab(page, tmp_path / "lab")
            page.goto(f"http://127.0.0.1:{port}/?token={token}")
            opened.wait_for_kernel()
            yield opened
            browser.close()
    finally:
        server.terminate()
        server.wait(60)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_for_port(port, server):
    for _ in range(1200):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        assert server.poll() is None, "JupyterLab exited"
        time.sleep(0.1)
    pytest.fail("JupyterLab did not start")
