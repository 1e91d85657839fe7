"""A text decision on a page beside a bare Playwright loop, and memory over many screenshots."""

import asyncio
import shutil
import time
from contextlib import closing

import psutil
from playwright.sync_api import sync_playwright

import thinkclock
from benchmarks.common import figure, results_folder
from tests.players import action, as_the_model
from thinkclock.core.time import TokenClock
from thinkclock.run.play.world_loop import Decision, Playthrough, play_episode
from thinkclock.worlds.web import WebPage

DECISIONS = 100
EPISODES = 100

folder = results_folder("pages")
counter = folder / "counter.html"
counter.write_text(
    "<p id=count>0</p><button onclick='count.textContent++'>Add</button>"
    + "".join(f"<li><a href=#>Item {number}</a>" for number in range(30))
)
# Each seed paints other noise, so that no two screenshots are alike and none is small.
noise = folder / "noise.html"
noise.write_text("""<canvas id=c width=400 height=400
onclick="document.body.dataset.outcome = 'pass'"></canvas><script>
const paint = c.getContext("2d"), image = paint.createImageData(400, 400);
image.data.forEach((_, at) => image.data[at] = Math.random() * 256);
paint.putImageData(image, 0, 0)</script>""")


def bare_s():
    """The least that a decision takes: look, click, let a second pass, and ask for a verdict."""
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        page.goto(counter.resolve().as_uri())
        started_s = time.perf_counter()
        for _ in range(DECISIONS):
            page.locator("body").aria_snapshot()
            page.get_by_role("button", name="Add").click()
            page.clock.run_for(1000)
            page.evaluate("document.body.dataset.outcome")
        return (time.perf_counter() - started_s) / DECISIONS


def looped_s():
    async def agent(*_):
        return Decision('click "Add"', tokens=5)

    past = Playthrough()
    with closing(WebPage(str(counter), horizon_s=DECISIONS)) as world:
        world.reset(0)
        started_s = time.perf_counter()
        asyncio.run(play_episode(world, agent, TokenClock(10), past))
        assert len(past.turns) == DECISIONS
        return (time.perf_counter() - started_s) / DECISIONS


pairs = [(looped_s(), bare_s()) for _ in range(3)]
ours, bare = (min(times) for times in zip(*pairs, strict=True))
figure(f"a decision: {ours * 1e3:.0f} ms, bare {bare * 1e3:.0f} ms; ratio", ours / bare, at_most=2)

megabytes = []


def player(_):
    megabytes.append(psutil.Process().memory_info().rss / 1e6)
    script.requests.clear()  # the scripted model would keep every picture that it is sent
    return action("click", x=50, y=50)


with as_the_model(player) as script:
    flags = {"observe": "screenshot", "clock": "paused", "episodes": EPISODES, "check": False}
    thinkclock.play(f"web:{noise}", "vllm:scripted", out=folder / "run", budgets=[0], **flags)
stored = sum(path.stat().st_size for path in (folder / "run" / "pictures").iterdir()) / 1e6
name = f"memory at episodes 10 and 100: {megabytes[9]:.0f} and {megabytes[-1]:.0f} MB"
figure(f"{name}, with {stored:.0f} MB stored; ratio", megabytes[-1] / megabytes[9], at_most=1.1)
figure("processes left", len(psutil.Process().children(recursive=True)), at_most=0)
