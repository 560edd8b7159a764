import csv
import shutil
import subprocess
import sys

import pytest

from vlarmor.evaluation import print_table, write_report
from vlarmor.evaluation.results import Ranks


def test_user_text_is_escaped_in_every_format(make_hardening_results, markup, tmp_path, capsys):
    misses = Ranks(tr=[99] * 16, ir=[99] * 16)
    results = make_hardening_results(0, 0, model=f"=cmd|{markup}", clean=misses)
    results = results.model_copy(update={"notes": ["<b>x</b>"]})
    html = write_report(results, tmp_path).read_text()
    print_table(results)
    stdout, markdown = capsys.readouterr().out, (tmp_path / "report.md").read_text()
    assert markup in stdout and "&lt;script&gt;" in html and "cmd\\|&lt;img" in markdown
    for text in (html, markdown):
        assert "<script" not in text and "<b>x" not in text and "undefined" in text
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert len(rows) == 12
    assert {(row["model"].rpartition(" (")[0], row["asr"]) for row in rows} == {(f"'=cmd|{markup}", "")}


def test_reporting_does_not_import_torch():
    script = (
        "import sys; from vlarmor.evaluation import thresholds; "
        "from vlarmor.evaluation.reporting import comparison, plots, report; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs Chromium")
@pytest.mark.parametrize("width", [1400, 360])
def test_report_renders_in_browser(run_directory, markup, width):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, requested_urls = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(report_url := (run_directory / "report.html").as_uri())
        assert requested_urls == [report_url] and page.title() == "vlarmor: Robustness report"
        assert page.locator(".summary").is_visible() and page.locator("#injected, script").count() == 0
        assert markup in page.locator(".example").first.inner_text() and page.locator("mark").count() > 0
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 7
        assert page.locator(".attackers .bar").first.bounding_box()["y"] < 800 and page.locator(".search").count() == 4
        assert markup in page.locator(".search").first.inner_text()
        photo = page.locator(".results .photo").first
        assert photo.bounding_box()["width"] > 40 and "image/jpeg" in photo.evaluate(
            "e => getComputedStyle(e).background"
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width
