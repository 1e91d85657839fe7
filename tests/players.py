"""Scripted players of outside benchmarks. Each reads only the request that a model would get."""

import io
import json
import re
from base64 import b64decode
from collections import deque
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageColor

from tests.scripted import Direct, Script, in_virtual_time
from thinkclock.core.chat import Message
from thinkclock.models.protocol import Control
from thinkclock.models.providers import ModelSpec


@contextmanager
def as_the_model(player, thinking_tokens=100):
    """Within this, every model is the player, after so much thinking, in virtual time."""
    script = Script(length=thinking_tokens)

    class Reader(Direct):
        def stream(self, call):
            answering = replace(script, answer=lambda *_: player(call.request))
            return Direct(answering, self.controls).stream(call)

    model = Reader(script, (Control.BUDGET,))
    with patch.object(ModelSpec, "open", lambda _: model), patch("asyncio.run", in_virtual_time):
        yield script


def pictures_in(message):
    return [b64decode(picture.base64) for picture in Message.parse(message).pictures]


def action(name, **fields):
    return json.dumps({"action": name, **fields})


def task_of(request):
    return re.search(r"Task: (.*)", request.prompt)[1]


def quoted_words(request):
    return re.findall(r'"([^"]*)"', task_of(request))


def mark(request, kind):
    return re.search(rf"(P\d+) {kind}", request.prompt)[1]


def turn_of(request):
    """How many actions it has taken, which it knows from its history."""
    return sum(message["role"] == "assistant" for message in request.messages)


def click_by_name(request):
    return f'click "{quoted_words(request)[0]}"'


def enter_text(request):
    steps = [
        action("click", target=mark(request, "text input")),
        action("type", text=quoted_words(request)[0]),
        'click "Submit"',
    ]
    return steps[turn_of(request)]


def choose_from_list(request):
    wanted = re.match(r"Select (.*) from the list", task_of(request))[1]
    steps = [
        action("click", target=mark(request, "select")),
        action("type", text=wanted),
        action("key", key="enter"),
        'click "Submit"',
    ]
    return steps[turn_of(request)]


def tick_boxes(request):
    wanted = re.match(r"Select (.*) and click Submit", task_of(request))[1]
    names = [] if wanted == "nothing" else wanted.split(", ")
    return f'click "{[*names, "Submit"][turn_of(request)]}"'


def click_colour(request):
    """Finds the square of the colour that is named, by its pixels alone."""
    [png] = pictures_in(request.messages[-1])
    pixels = np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))
    task_area_px = 50
    named = re.match(r"Click on the (\w+) colored box", task_of(request))
    if named:
        colour = ImageColor.getrgb(named[1])
    else:  # the task shows a swatch in place of a name: the one solid block of 5x5 on its yellow
        blocks = np.lib.stride_tricks.sliding_window_view(pixels[:task_area_px], (5, 5), (0, 1))
        solid = blocks[(blocks == blocks[..., :1, :1]).all(axis=(2, 3, 4))][:, :, 0, 0]
        others = solid[(solid != (255, 255, 0)).any(axis=1)]
        colour = others[0] if len(others) else (255, 255, 0)
    ys, xs = np.nonzero((pixels[task_area_px:] == colour).all(axis=2))
    return action("click", x=float(np.median(xs)), y=float(np.median(ys)) + task_area_px)


MINIWOB_PLAYERS = {
    "click-button": (click_by_name, "text"),
    "click-link": (click_by_name, "text"),
    "enter-text": (enter_text, "text"),
    "choose-list": (choose_from_list, "text"),
    "click-checkboxes": (tick_boxes, "text"),
    "click-color": (click_colour, "screenshot"),
}

MOVES = {"U": 1, "S": 0, "D": -1}
FAR_SIDE = 9


def freeway(request):
    """A player of Freeway, as a planner or for one move, by the prompt that it is given.

    As a planner it works through a route, at ten tokens a move, and then boxes it. For one move it
    looks one turn ahead, and follows any notes on that turn where they are safe.
    """
    prompt, _, notes = request.prompt.partition("\n> ")
    turn = int(re.findall(r"t_\d = (\d+) ", prompt)[-1])
    lane = int(re.search(r"Position:\*\* \\\( \(0, (\d)\)", prompt)[1])
    cars = {
        int(number): re.findall(r"\((-?\d+), (-?\d+), (left|right), (\d+)\)", row)
        for number, row in re.findall(r"^\| (\d) \| (.*)", prompt, re.MULTILINE)
    }

    def is_safe(lane, turns_ahead):
        for head, tail, way, speed in cars.get(lane, []):
            moved = int(speed) * turns_ahead * (1 if way == "right" else -1)
            low, high = sorted((int(head) + moved, int(tail) + moved))
            if low <= 0 <= high:
                return False
        return lane >= 0

    if "Choose **one** action" not in prompt:
        route = shortest_route(lane, is_safe)
        working = "".join(f"{'so ' * 9}{turn + ahead}:{move} " for ahead, move in enumerate(route))
        return rf"{working}\boxed{{{route}}}"
    advice = re.findall(rf" {turn}:(\w)", notes)
    safe_moves = [move for move in [*advice, *MOVES] if is_safe(lane + MOVES[move], 1)]
    return rf"\boxed{{{(safe_moves or ['S'])[0]}}}"


def shortest_route(lane, is_safe):
    routes = deque([(lane, "")])
    reached = set()
    while routes:
        lane, route = routes.popleft()
        if lane == FAR_SIDE:
            return route
        for move, step in MOVES.items():
            place = (lane + step, len(route) + 1)
            if place not in reached and is_safe(*place):
                reached.add(place)
                routes.append((lane + step, route + move))
    return "U"
