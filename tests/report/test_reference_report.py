"""The report of the reference sweep, rebuilt from its records and read in browsers."""

import json
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pandas as pd
import pytest

from fuselab.report import views
from fuselab.store.folder import SweepFolder

pytestmark = pytest.mark.slow
REFERENCE = SweepFolder(Path(__file__).parents[2] / "reports/reference")
CHROMIUM, FIREFOX = ("chromium", "chromium-browser", "google-chrome"), ("firefox-esr", "firefox")
A_READING = """async () => {
    await Promise.all([...document.images].map(image => image.decode()));
    const found = {
        window: [innerWidth, document.documentElement.scrollWidth],
        figure_top: document.querySelector("figure").getBoundingClientRect().top,
        words: document.body.innerText.split(/\\s+/).length,
    };
    const filter = document.getElementById("filter"), headings = [...document.querySelectorAll("#rows th")];
    filter.value = "tuned sigmoid_residual";
    filter.dispatchEvent(new Event("input"));
    for (const name of ["shape", "latency (ms)"]) {
        const heading = headings.find(one => one.textContent === name);
        heading.firstChild.click();
        const shown = document.querySelectorAll("#rows tbody tr:not([hidden])");
        found[name] = [...shown].map(row => row.cells[heading.cellIndex].textContent);
    }
    document.querySelector("nav a[href='#claims']").click();
    found.claims_top = document.getElementById("claims").getBoundingClientRect().top;
    return found;
}"""


def assert_reads_well_on_a_laptop(found):
    assert found["window"][1] <= found["window"][0] == 1366 and found["figure_top"] < 400 and found["words"] < 4000
    shapes = [tuple(map(int, shape.split("x"))) for shape in found["shape"]]
    assert len(shapes) == 13 and shapes == sorted(shapes)  # and not tuned_triton's too
    assert found["latency (ms)"] == sorted(found["latency (ms)"], key=float) and abs(found["claims_top"]) < 2


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    folder = SweepFolder(tmp_path_factory.mktemp("rebuilt"))
    views.write(folder, REFERENCE.read())
    return folder


@pytest.fixture
def page(rebuilt):
    from playwright.sync_api import sync_playwright  # a host without a browser need not have it

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=next(filter(None, map(shutil.which, CHROMIUM))))
        page, trouble = browser.new_page(viewport={"width": 1366, "height": 768}), []
        local = "file:", "data:", "blob:"
        page.on("request", lambda request: request.url.startswith(local) or trouble.append(request.url))
        page.on("pageerror", lambda error: trouble.append(error))
        page.goto(rebuilt.report.as_uri())
        yield page
        assert not trouble


def test_the_folder_opens_whole_and_gives_its_own_table(rebuilt):
    committed = pd.read_csv(REFERENCE.csv)
    assert len(committed) == REFERENCE.read().manifest.planned_rows
    pd.testing.assert_frame_equal(pd.read_csv(rebuilt.csv)[committed.columns], committed)


@pytest.mark.needs(*CHROMIUM)
def test_in_chromium(page):
    assert_reads_well_on_a_laptop(page.evaluate(A_READING))
    page.set_viewport_size({"width": 1280, "height": 800})
    page.fill("#filter", "wrong")
    cause = page.locator("#rows tbody tr:visible td.text").first.bounding_box()
    assert cause["x"] + cause["width"] <= 1280 - 24
    parts = page.locator("tr", has_text="split_gemm").locator("td:nth-child(3)").all_text_contents()
    assert set(parts) == {"GEMM"}


@pytest.mark.needs(*FIREFOX)
def test_in_firefox(rebuilt, tmp_path):
    """Playwright drives only its own build of Firefox, so here the page reads itself and prints what it found."""
    script = (
        f"<script>({A_READING})().catch(String).then(found => dump(`FOUND ${{JSON.stringify(found)}}\\n`))</script>"
    )
    (copy := tmp_path / "report.html").write_text(rebuilt.report.read_text() + script)
    (tmp_path / "user.js").write_text('user_pref("browser.dom.window.dump.enabled", true);')
    program = next(filter(None, map(shutil.which, FIREFOX)))
    command = [program, "--headless", "--offline", "--no-remote", "--profile", tmp_path, copy]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"HOME": tmp_path}) as firefox:
        (limit := threading.Timer(120, firefox.kill)).start()
        line = next((line for line in firefox.stdout if line.startswith("FOUND ")), "FOUND null")
        limit.cancel()
        firefox.terminate()
    assert_reads_well_on_a_laptop(json.loads(line.removeprefix("FOUND ")))


@pytest.mark.needs(*CHROMIUM)
def test_the_filter_outlasts_a_visit_elsewhere_and_a_name_stays_in_sight(page, rebuilt):
    page.fill("#filter", "fused 1024 x 8192 x 8192")
    page.goto(rebuilt.figure.as_uri())
    page.go_back()
    assert page.inner_text("#count") == "2 rows" and page.locator("#rows tbody tr:visible").count() == 2
    name = page.locator("#rows tbody tr:visible td").first
    left = name.bounding_box()["x"]
    assert page.evaluate("document.querySelector('#every-row .scroll').scrollLeft = 200") and left > 0
    assert page.evaluate("document.querySelector('#every-row .scroll').scrollLeft") > 50
    assert name.bounding_box()["x"] == left


@pytest.mark.needs(*CHROMIUM)
def test_on_a_phone_figures_keep_their_size_and_causes_are_on_the_screen(page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.reload()
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    scales = page.evaluate("[...document.images].map(image => image.width / image.naturalWidth)")
    edges = page.evaluate("[...document.querySelectorAll('.cause, td.text')].map(c => c.getBoundingClientRect().right)")
    assert len(scales) > 15 and min(scales) > 0.8 and max(edges) <= 375
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    widths = page.evaluate("[...document.querySelectorAll('table:not(.grid)')].map(table => table.scrollWidth)")
    lines = page.evaluate("[...document.querySelectorAll('main .whole')].map(number => number.getClientRects().length)")
    assert max(widths) <= 375 and len(lines) > 10 and set(lines) == {1}


@pytest.mark.needs(*CHROMIUM)
def test_its_links_work_in_a_sandboxed_frame_as_in_mlflow(page, rebuilt):
    page.set_content('<iframe sandbox="allow-scripts" width="1000" height="600"></iframe>')
    show = "text => document.querySelector('iframe').src = URL.createObjectURL(new Blob([text], {type: 'text/html'}))"
    page.evaluate(show, rebuilt.report.read_text())
    frame = page.frame_locator("iframe")
    frame.locator("#rows th button").first.wait_for(state="attached")
    frame.get_by_role("link", name="Claims").click()
    assert abs(frame.locator("#claims").evaluate("heading => heading.getBoundingClientRect().top")) < 2
