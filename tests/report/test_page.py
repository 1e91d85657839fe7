"""The report, in real Chromium with the network off."""

import csv
import os
import re

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

import thinkclock
from tests.conftest import DATA
from tests.logged import feedback, line, text_of
from tests.players import as_the_model
from tests.run.test_pictures_and_history import Lamp
from thinkclock.api.demo import TRIALS
from thinkclock.worlds.crossing import Crossing

HOSTILE = ["</script><b>x", "[/bold]", "=1+1"]
PHONE = {"width": 375, "height": 700}
A4_TEXT_WIDTH = {"width": 700, "height": 1000}
SMOLLM2 = DATA / "measured_smollm2.csv"


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def view(browser, tmp_path):
    """Opens report.html once its charts are drawn. Errors and requests fail the test."""
    faults = []

    def view(**settings):
        page = browser.new_page(offline=True, **settings)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("request", lambda each: each.url.startswith("http") and faults.append(each.url))
        page.goto((tmp_path / "report.html").as_uri())
        wait_for_charts(page)
        return page

    yield view
    for context in browser.contexts:
        context.close()
    assert not faults


def wait_for_charts(page):
    page.wait_for_selector(".chart svg")
    page.wait_for_selector("body:not([aria-busy])")
    assert page.locator(".chart svg").count() == page.locator(".chart").count()


def move(page, **positions):
    for slider, position in positions.items():
        page.fill(f"#{slider}", str(position))
    wait_for_charts(page)


def flags_shown(page):
    """The flags that ask what the sliders read."""
    flags = ["--deadline", page.inner_text("#deadline-name")]
    latency = page.inner_text("#latency-name")
    if latency != "as recorded":
        latency, _, wait = latency.partition(", after ")
        flags += ["--latency", latency.removesuffix(" a token")]
        if wait:
            flags += ["--first-token", wait]
    return flags


def view_text(page):
    """The view's text with each chart's labels sorted, since new data may put them in any order."""
    text = page.inner_text("#view")
    for labels in page.locator("#view .chart").all_inner_texts():
        text = text.replace(labels, "\n".join(sorted(labels.splitlines())), 1)
    return text


def drawn_rates(page, chart):
    """The rate of each point of a chart, from the data that its marks hold."""
    rows = page.eval_on_selector_all(
        f"#{chart} .role-mark.mark-symbol path", "marks => marks.map(each => each.__data__.datum)"
    )
    return {row["rate"] for row in rows}


def table_under(page, heading):
    rows = page.locator("section", has=page.get_by_role("heading", name=heading)).locator("tr")
    return [row.split("\t") for row in rows.all_inner_texts()[1:]]


def test_the_first_screen_of_the_demo_says_what_it_is_on_a_phone(cli, view):
    cli("demo --out .")
    page = view(viewport=PHONE)
    lead = page.locator("dl").first
    assert lead.bounding_box()["y"] + lead.bounding_box()["height"] < PHONE["height"]
    assert ("SmolLM3-3B" in lead.inner_text(), "Modelled" in lead.inner_text()) == (True, True)
    assert page.inner_text("h1").startswith("Of 500 requests, thinkclock answered")
    for words in ("40 maths problems", "on new tasks", "3 attempts at the same task"):
        assert words in page.inner_text("#view dl")
    assert os.path.getsize("report.html") < 3e6


@pytest.mark.parametrize("clocks", ["wall", "paused,token:30,wall"])
def test_everything_follows_each_control_and_equals_the_commands_answer(cli, view, write, clocks):
    trials = pl.read_csv(SMOLLM2)
    is_odd = pl.col("task").rank("dense") % 2 == 1
    scenario = pl.when(is_odd).then(pl.lit("odd")).otherwise(pl.lit("even"))
    path = write(trials.with_columns(scenario=scenario).write_csv())
    cli(f"plan --deadline 5s --clock {clocks} --report report.html", path)
    page = view()
    asked = view_text(page)
    bests = set()
    for positions in [{"deadline": 2}, {"latency": 2}, {"deadline": 7}, {"latency": 5}]:
        move(page, **positions)
        command = [f"plan --clock {clocks}", path, *flags_shown(page)]
        planned = cli(*command, "--json").json
        assert cli(*command).words.startswith(page.inner_text("h1"))
        assert page.locator(".warnings li").all_inner_texts() == planned["warnings"]
        for best in planned["best"]:
            if best["scenario"] is None and best["pass_k"]:
                assert f"about {best['expected']:.1%} on new tasks" in page.inner_text("#view dl")
                bests.add(best["budget"])
        for chart, scenario in [("curve", None), ("scenario-0", "even"), ("scenario-1", "odd")]:
            rows = [row for row in planned["rows"] if row["scenario"] == scenario]
            assert drawn_rates(page, chart) == {round(row["pass_k"], 5) for row in rows}
        by_scenario = [best for best in planned["best"] if best["scenario"]]
        by_scenario.sort(key=lambda best: best["scenario"])
        shown = [row[-3] for row in table_under(page, "Each scenario")]
        assert shown == [f"{100 * best['pass_k']:.1f}" for best in by_scenario]
    assert len(bests) > 1
    page.click("button")
    expect(page.locator("#deadline-name")).to_have_text("5 s")
    wait_for_charts(page)
    assert view_text(page) == asked


def test_the_sliders_are_named_and_stay_in_step_with_the_page(cli, view):
    cli("plan --report report.html", SMOLLM2)
    page = view()
    deadline = page.get_by_role("slider", name="Deadline", exact=True)
    assert deadline.get_attribute("aria-valuetext") == "none: the clock is paused"
    expect(page.get_by_role("slider", name="Latency", exact=True)).to_be_disabled()
    move(page, deadline=3)
    assert f"within {deadline.get_attribute('aria-valuetext')}" in page.inner_text("h1")
    page.goto("about:blank")
    page.go_back()
    wait_for_charts(page)
    is_paused = deadline.input_value() == "0"
    assert ("paused" in page.inner_text("h1")) == is_paused
    assert ("paused" in page.inner_text("#deadline-name")) == is_paused


CLIPPED = """() => [...document.querySelectorAll(".chart text, caption")].filter((each) => {
  const range = document.createRange();
  range.selectNodeContents(each);
  const edge = each.closest("svg, .scroll").getBoundingClientRect().right;
  return range.getBoundingClientRect().right > edge + 1;
}).map((each) => each.textContent)"""


def test_on_a_narrow_phone_nothing_is_clipped_and_a_slider_leaves_a_chart_in_place(cli, view):
    models = ["the quick model of the spring release", "slow"]
    rows = [
        (model, task, budget, task < 2 + 4 * rank + budget, (1 + 3 * rank) * budget, 0.01)
        for rank, model in enumerate(models)
        for task in range(9)
        for budget in (1, 2)
    ]
    columns = ["model", "task", "budget", "correct", "seconds", "cost"]
    pl.DataFrame(rows, columns, orient="row").write_csv("trials.csv")
    cli("plan trials.csv --deadline 4s --clock paused,wall --report report.html")
    page = view(viewport={"width": 320, "height": 600})
    assert page.evaluate(CLIPPED) == []
    assert "spring release" in " ".join(page.locator("#curve tspan").all_text_contents())
    chart = page.locator("#causes")
    chart.evaluate("each => each.scrollIntoView({block: 'center'})")
    top = chart.bounding_box()["y"]
    for position in (0, 9):
        move(page, deadline=position)
        assert chart.bounding_box()["y"] == pytest.approx(top, abs=2)


def test_a_range_of_deadlines_reads_as_its_real_values(cli, view):
    question = "--deadline 2s..12s --latency 10ms,40ms"
    cli(f"simulate --curve saturating:192 {question} --report report.html")
    page = view()
    move(page, deadline=7, latency=0)
    assert flags_shown(page) == ["--deadline", "4 s to 24 s", "--latency", "5 ms, 20 ms"]


def test_another_latency_keeps_the_recorded_wait_for_a_first_token(cli, view, write):
    # Each trial waits 3 s, and then writes at 10 ms a token. Only the longer one is right.
    rows = (f"{t},{n},{n > 20},{n},3,{3 + n / 100}\n" for t in range(5) for n in (20, 200))
    header = "task,budget,correct,output_tokens,first_token_seconds,seconds\n"
    trials = write(header + "".join(rows))
    cli("plan --deadline 4s --report report.html", trials)
    page = view()
    for position in range(1, int(page.get_attribute("#latency", "max")) + 1):
        move(page, latency=position)
        latency, wait = re.findall(r"\d+", page.inner_text("#latency-name"))
        assert wait == "3"
        assert page.inner_text("h1").startswith("Use a budget of 200") == (int(latency) <= 5)
    assert "add --first-token 3s" in cli("plan --deadline 4s --latency 10ms", trials).words


def test_the_map_is_headed_by_the_deadlines_of_all_scenarios(cli, view, write):
    trials = write("scenario,task,budget,correct,seconds\nvoice,a,0,1,1\nmail,b,0,1,9\n")
    cli("plan --deadline voice=1s --deadline mail=60s --report report.html", trials)
    assert "1 s to 60 s" in view().locator("#map thead th").all_inner_texts()


def test_a_cliff_is_drawn_as_one(cli):
    flags = {"curve": "overthinking:192,600", "deadline": "5s", "latency": "20ms"}
    points = thinkclock.simulate(**flags).chart["data"]["values"]
    rates = {point["budget"]: point["rate"] for point in points}
    assert rates[250] == max(rates.values())  # 5 s at 20 ms a token
    assert rates[251] == 0


def test_loads_are_one_chart_in_their_order(cli, view, public, write):
    lines = (public / "vllm_serve_llama8b_rates.jsonl").read_text().splitlines()
    speeds = write("\n".join(reversed(lines)), "speeds.jsonl")
    planned = cli("plan --deadline 8s --report report.html --json --speed", speeds, TRIALS).json
    page = view()
    assert re.search("within 8 s.*first token after", page.inner_text("h1"))
    assert page.locator(".chart").count() == 1
    assert drawn_rates(page, "load") == {round(best["pass_k"], 5) for best in planned["best"]}
    loads = [row[0] for row in table_under(page, "Success against load")]
    assert loads[:6] == [*(f"sgl {rate}/s" for rate in (1, 10, 20, 30, 35)), "sgl all at once"]


def test_each_other_option_is_wrong_slow_or_expensive(cli, view, write):
    # Each model's share right, seconds and dollars. The deadline is 5 s, and the limit $0.01.
    models = {"good": (0.8, 1, 0.001), "a": (0.4, 1, 0.001), "b": (1, 9, 0.001), "c": (1, 1, 0.5)}
    rows = [
        f"{model},{task},low,{task < 20 * right},{seconds},{cost}\n"
        for model, (right, seconds, cost) in models.items()
        for task in range(20)
    ]
    trials = write("model,task,budget,correct,seconds,cost\n" + "".join(rows))
    cli("plan --deadline 5s --max-cost 0.01 --report report.html", trials)
    verdicts = {
        row[0][0]: row[1].partition(".")[0] for row in table_under(view(), "Why not the others")
    }
    assert verdicts == {"a": "Wrong", "b": "Slow", "c": "Expensive"}


def test_an_option_with_other_tasks_or_no_times_is_not_called_tied_or_slow(cli, view, write):
    rows = [
        *(f"best,{task},{task < 12},1\n" for task in range(20)),
        *(f"fewer,{task},{task < 8},1\n" for task in range(10)),
        *(f"untimed,{task},{task < 12},{1 if task % 2 else ''}\n" for task in range(20)),
    ]
    trials = write("model,task,correct,seconds\n" + "".join(rows))
    cli("plan --deadline 5s --report report.html", trials)
    verdicts = [row[1].partition(".")[0] for row in table_under(view(), "Why not the others")]
    assert verdicts == ["Not alike", "Untimed"]


def test_a_model_keeps_its_colour_where_another_has_no_price(write):
    trials = write("model,task,correct,seconds,cost\na,t,1,1,\nb,t,1,2,0.1\n")
    panels = thinkclock.plan(trials, deadline="5s").frontier_chart["vconcat"]
    domains = [panel["layer"][1]["encoding"]["color"]["scale"]["domain"] for panel in panels]
    assert domains == [["a", "b"], ["a", "b"]]


def test_costs_are_shown_beside_loads(cli, view, public):
    speeds = public / "vllm_serve_llama8b_rates.jsonl"
    cli("plan --deadline 8s --price 0,4 --report report.html --speed", speeds, TRIALS)
    assert any("$" in cell for row in table_under(view(), "Cost and the frontier") for cell in row)


def test_efforts_that_differ_are_not_called_flat(public):
    result = thinkclock.plan(sorted(public.glob("effort_nonobench_*.csv")), deadline="10m")
    warnings = " ".join(result.warnings)
    assert "flat" not in warnings
    assert "The data cannot tell any budget of gpt-5.2 from the best, though" in warnings


def test_any_episode_can_be_picked_by_cause_and_shows_its_losing_decision(tmp_path, view):
    class Patient(Crossing):
        def act(self, action):
            return super().act("go" if self._time_s >= 40 else "wait")

    with as_the_model(lambda _: "wait"):
        flags = {"budgets": [0], "clock": "paused", "episodes": 30, "check": False}
        run = thinkclock.play(Patient, "vllm:m", out=tmp_path / "run", **flags)
    thinkclock.plan(run).save_report(tmp_path / "report.html")
    lost = thinkclock.show(run, cause="wrong", limit=99).to_dict()["rows"]
    page = view()
    assert page.locator("#pick option").count() == 30
    page.get_by_label("Cause").select_option("acted wrongly")
    assert page.locator("#pick option").count() == len(lost) > 1
    page.select_option("#pick", index=len(lost) - 1)
    turns = lost[-1]["turns"]
    shown = page.inner_text("#episode")
    assert f"Number {len(turns)} of {len(turns)}" in shown
    assert turns[-1]["seen"] in page.inner_text("#episode dl")
    assert page.locator("#episode tr").last.inner_text().startswith(f"{len(turns)}, at")


@pytest.mark.parametrize(
    ("player", "headline"),
    [
        (lambda _: "ok", "Nothing passed, so no budget .* ran out of time \\(100.0%\\)"),
        (lambda _: 1 / 0, "Nothing passed: every episode ended in an error"),
    ],
)
def test_a_run_in_which_nothing_passed_recommends_nothing(tmp_path, player, headline):
    with as_the_model(player):
        flags = {"budgets": [0, 8], "episodes": 1, "check": False}
        run = thinkclock.play(Lamp, "vllm:m", out=tmp_path / "run", **flags)
    assert re.match(headline, " ".join(repr(thinkclock.plan(run)).split()))


@pytest.mark.parametrize(
    "command",
    [
        f"plan {SMOLLM2} --deadline 5s --clock paused,token:30,wall --save policy.json",
        f"plan {TRIALS} --deadline 8s --latency 20ms --price 1,4 --capacity 0.5 --per-stream 1ms",
        f"plan {DATA / 'episodes-v1'}",
        "reproduce",
    ],
    ids=["clocks", "costs", "episodes", "reproduce"],
)
def test_it_fits_a_phone_in_the_dark_and_paper_and_is_accessible(cli, view, command):
    assert cli(command, "--report", "report.html").code == 0
    page = view(viewport=PHONE, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 29)"
    assert ("claims hold" in page.inner_text("h1")) == (command == "reproduce")
    too_wide = "boxes => boxes.filter(each => each.scrollWidth > each.clientWidth + 1).length"
    assert page.eval_on_selector_all(".scroll:not(.wide)", too_wide) == 0

    page.set_viewport_size(A4_TEXT_WIDTH)
    page.emulate_media(media="print")
    assert page.eval_on_selector_all(".scroll", too_wide) == 0

    if "AXE_CORE" not in os.environ:
        pytest.skip("AXE_CORE does not name axe-core's axe.min.js")
    page.add_script_tag(path=os.environ["AXE_CORE"])
    for scheme in ("light", "dark"):
        page.emulate_media(media="screen", color_scheme=scheme)
        found = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
        assert [each["id"] for each in found if each["impact"] in ("serious", "critical")] == []


def test_names_stay_text_everywhere(cli, write, view, tmp_path):
    rows = (f"{name},t,{budget},1,1\n" for name in HOSTILE for budget in (1, 2))
    trials = write("scenario,task,budget,correct,seconds\n" + "".join(rows))
    outcome = cli("plan --deadline 2s --report report.html --csv out.csv", trials)
    page = view()
    move(page, deadline=5)
    assert all(name in outcome.out and name in page.inner_text("main") for name in HOSTILE)
    assert page.locator("#view b").count() == 0
    saved = {
        row["scenario"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    }
    assert saved == {"", "</script><b>x", "[/bold]", "'=1+1"}


def test_what_a_model_replied_stays_text(tmp_path, view):
    reply = "</script><b>x</b><img src=x onerror=alert(1)>"
    with as_the_model(lambda _: reply):
        flags = {"budgets": [0], "clock": "paused", "episodes": 1, "check": False}
        run = thinkclock.play(Lamp, "vllm:m", out=tmp_path / "run", **flags)
    thinkclock.plan(run).save_report(tmp_path / "report.html")
    page = view()
    assert reply in page.inner_text("#episode")
    assert page.locator("#episode b, #episode img[onerror]").count() == 0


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


@pytest.mark.parametrize("viewport", [PHONE, A4_TEXT_WIDTH])
def test_the_page_on_traffic_fits_and_its_callers_text_stays_text(view, write, tmp_path, viewport):
    lines = [
        line(
            number,
            ["governed", "control"][number % 2],
            scenario=HOSTILE[number % 3],
            time=f"2026-12-0{1 + number % 5}T10:00:00.000+00:00",
        )
        for number in range(60)
    ]
    log = write(text_of([*lines, feedback(HOSTILE[0], correct=True)]), "log.jsonl")
    thinkclock.traffic_report(log, price="1,4").save_report(tmp_path / "report.html")
    page = view(viewport=viewport)
    assert page.locator("dt").all_inner_texts() == ["On time", "Saved", "Quality", "Next"]
    assert set(HOSTILE) <= set(page.locator("td").all_inner_texts())
    assert page.locator("main b").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
