"""Links, the filter and the keyboard in a bench's report, in a browser."""

import shutil
from dataclasses import replace

import pytest
from test_reference_report import CHROMIUM

from fuselab.report import page as report
from fuselab.store import results
from made_up import bench

pytestmark = [pytest.mark.slow, pytest.mark.needs(*CHROMIUM)]
CAUSE = "The output is off by 5.4e-06 on the timed input, because line 12 leaves out the bias. " * 2


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=next(filter(None, map(shutil.which, CHROMIUM))))


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    made = bench(first={1: [2.0, "wrong"], 2: ["wrong", 1.5], 12: [2.0]}, second={1: ["crashed"], 2: [3.0]})
    rows = [
        one.model_copy(update={"verdict": replace(one.verdict, cause=CAUSE, cause_kind=one.verdict.status)})
        if one.verdict.status != "correct"
        else one
        for one in made.rows
    ]
    made = made.model_copy(update={"rows": rows})
    file = tmp_path_factory.mktemp("bench") / "report.html"
    file.write_text(report.render(made, results.table(made)).html)
    return file.as_uri()


@pytest.fixture
def page(browser, address):
    opened = browser.new_page(viewport={"width": 1280, "height": 800})
    opened.goto(address)
    yield opened
    opened.close()


def shown(page):
    count = page.locator("#rows tbody tr:visible").count()
    assert page.inner_text("#count").startswith(f"{count} row")
    return count


def test_a_mark_leads_to_its_cause_in_sight_and_takes_the_focus_there(page):
    page.locator("#marks a.wrong").first.press("Enter")
    cause = page.locator("tr.target td.text")
    box = cause.bounding_box()
    assert "line 12" in cause.inner_text() and 0 < box["y"] < 800
    assert box["x"] + box["width"] <= page.locator("#every-row .scroll").evaluate(
        "e => e.getBoundingClientRect().right"
    )
    assert page.evaluate("document.activeElement.matches('tr.target')")


def test_a_marked_row_obeys_the_filter_and_a_link_to_a_hidden_row_clears_it(page):
    page.locator("#marks a.wrong").first.click()
    page.fill("#filter", "second")
    assert shown(page) == 2
    page.locator("#marks a.wrong").first.click()
    assert shown(page) == 7 and page.input_value("#filter") == ""


def test_the_filter_comes_back_with_back_and_with_the_address(page, browser):
    page.fill("#filter", "second")
    page.locator("a[data-filter='wrong']").click()
    assert shown(page) == 2 and page.input_value("#filter") == "wrong"
    page.go_back()
    assert page.input_value("#filter") == "second"
    other = browser.new_page()
    other.goto(page.url)
    assert other.input_value("#filter") == "second" and shown(other) == 2


@pytest.mark.parametrize(
    ("words", "count"), [("problem 2", 3), ("problem 1 sample 1", 1), ("problem 7", 0), ("1024 x 1024 x 1024", 7)]
)
def test_a_phrase_names_rows(page, words, count):
    page.fill("#filter", words)
    assert shown(page) == count


@pytest.mark.parametrize("width", [1280, 390])
def test_every_score_is_in_sight_beside_a_long_name(browser, tmp_path, width):
    made = bench(**{"a_long_name_of_a_model_at_temperature_0.8": {1: [2.0, "wrong"], 2: ["skipped", 1.5]}})
    file = tmp_path / "report.html"
    file.write_text(report.render(made, results.table(made)).html)
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto(file.as_uri())
    assert page.locator("#scores td").count() >= 12
    assert page.locator("#scores").evaluate("e => e.parentElement.scrollWidth <= e.parentElement.clientWidth")


def test_a_number_in_a_tables_cause_stays_on_one_line(page):
    assert page.locator("#rows td.text .whole").first.text_content() == "5.4e-06"
