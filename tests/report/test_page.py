"""The report, in real Chromium with the network off."""

import csv

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

import thinkclock
from tests.conftest import DATA

HOSTILE = ["</script><b>x", "[/bold]", "=1+1"]


@pytest.fixture
def view(chromium, tmp_path):
    """Opens report.html once its charts are drawn. Errors and requests fail the test."""
    faults = []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)

        def view(**settings):
            page = browser.new_page(offline=True, **settings)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda said: said.type == "error" and faults.append(said.text))
            page.on("request", lambda each: each.url.startswith("http") and faults.append(each.url))
            page.goto((tmp_path / "report.html").as_uri())
            expect(page.locator(".chart svg")).to_have_count(page.locator(".chart").count())
            expect(page.locator("#curve .mark-symbol path").first).to_be_visible()
            return page

        yield view
    assert not faults


def test_the_controls_move_the_recommendation_to_what_plan_gives(cli, smollm2, view):
    cli("plan --deadline 5s --report report.html", smollm2)
    page, budgets = view(), set()
    asked = page.inner_text("#headline")
    for deadline, latency in [(3, 0), (6, 0), (1, 2), (4, 0), (4, 4)]:
        page.fill("#deadline", str(deadline))
        page.fill("#latency", str(latency))
        speed = page.inner_text("#latency-name").removesuffix(" a token")
        planned = thinkclock.plan(
            smollm2,
            deadline=page.inner_text("#deadline-name"),
            latency=None if speed == "as recorded" else speed,
        )
        assert " ".join(str(planned).split()).startswith(page.inner_text("#headline"))
        expect(page.locator("#curve .role-mark.mark-text text")).to_have_text(str(planned.budget))
        budgets.add(planned.budget)
    assert len(budgets) > 2
    page.click("button")
    expect(page.locator("#headline")).to_have_text(asked)
    assert "thinkclock plan --deadline 5s" in page.inner_text("pre")


@pytest.mark.parametrize(
    "command",
    [
        f"plan {DATA / 'measured_smollm2.csv'} --deadline 5s --clock paused,token:30,wall",
        f"plan {DATA / 'episodes-v1'}",
        "simulate --curve saturating:192 --deadline 2s..12s --latency 20ms",
        "reproduce",
    ],
    ids=["clocks", "episodes", "simulate", "reproduce"],
)
def test_it_fits_a_phone_in_the_dark(cli, view, command):
    assert cli(command, "--report", "report.html").code == 0
    page = view(viewport={"width": 375, "height": 700}, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 29)"
    assert ("Timeline" in page.inner_text("main")) == ("episodes" in command)
    assert page.locator("#controls").count() == ("episodes" not in command)


def test_names_stay_text_everywhere(cli, write, view, tmp_path):
    rows = (f"{name},t,{budget},1,1\n" for name in HOSTILE for budget in (1, 2))
    trials = write("scenario,task,budget,correct,seconds\n" + "".join(rows))
    outcome = cli("plan --deadline 2s --report report.html --csv out.csv", trials)
    page = view()
    assert all(name in outcome.out and name in page.inner_text("main") for name in HOSTILE)
    assert page.locator("b", has_text="x").count() == 0
    saved = {
        row["scenario"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    }
    assert saved == {"", "</script><b>x", "[/bold]", "'=1+1"}


def test_a_report_on_a_million_trials_is_under_3_mb(tmp_path):
    rng, at = np.random.default_rng(0), np.arange(1_000_020)
    budget = 32 << (at % 7)
    columns = {
        "task": at // 21,
        "budget": budget,
        "scenario": at // 21 % 5,
        "seconds": budget * 0.02,
    }
    trials = pl.DataFrame(columns | {"correct": rng.random(len(at)) < budget / (budget + 100)})
    thinkclock.plan(trials, deadline="5s").save_report(tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 3e6


def test_a_notebook_gets_the_table_and_the_chart(smollm2, tmp_path):
    result = thinkclock.plan(smollm2, deadline="5s")
    assert all(part in result._repr_html_() for part in ("<table>", "57.1", "image/svg+xml"))
    result.save_chart(tmp_path / "chart.svg")
    assert "thinking budget (tokens)" in (tmp_path / "chart.svg").read_text()
