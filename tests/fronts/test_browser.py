import os

import pandas as pd


def test_run_fills_the_heatmap_and_the_winners_can_be_saved(lab):
    page = lab.page
    lab.command("notebook:run-all-cells")
    page.wait_for_selector(".gw-plan:has-text('36 kernels x 5 problems on CPU')")
    page.wait_for_selector(".gw-plot .js-plotly-plot")
    assert lab.heatmap_values() == []

    page.fill(".gw-shapes textarea", "0x1x1")
    page.wait_for_selector(".gw-error:has-text('M must be a whole number')")
    assert page.is_disabled(".gw-run")

    page.fill(".gw-shapes textarea", "256x256x256, 64x512x128")
    page.click(".gw-knob-pipeline button:has-text('pack_b')")
    page.wait_for_selector(".gw-plan:has-text('18 kernels x 2 problems')")
    page.click(".gw-run")
    page.wait_for_selector(".gw-status:has-text('38 rows for 2 problems: 38 ok')")
    page.wait_for_selector(".gw-plot .heatmap-label:has-text('★')")
    shown = lab.heatmap_values()
    assert len(shown) == 9
    assert min(shown) > 0
    assert page.locator(".gw-plot .xtick text").all_text_contents() == ["64", "256", "1024"]
    box = page.query_selector(".gw-plot")
    page.wait_for_function("box => box.querySelector('svg').clientWidth <= box.clientWidth", arg=box)
    assert "measured on CPU" in page.text_content(".gw-plot .gtitle-subtitle")

    page.click(".gw-save")
    page.wait_for_selector(".gw-status:has-text('Saved')")
    assert pd.read_csv(lab.folder / "best_kernels.csv")["M"].tolist() == [64, 256]
    if folder := os.environ.get("SCREENSHOTS"):
        for theme in ("Light", "Dark"):
            lab.command("apputils:change-theme", theme=f"JupyterLab {theme}")
            page.wait_for_timeout(3000)
            page.screenshot(path=f"{folder}/panel-{theme.lower()}.png")

    lab.command("docmanager:save")
    page.wait_for_function("!window.jupyterapp.shell.currentWidget.context.model.dirty")
    page.reload()
    page.wait_for_selector(".gw-plot .heatmap-label:has-text('★')")
    assert lab.heatmap_values() == shown
    assert lab.console_errors == []
