"""The scripted server as a program. GET /spent gives its calls and tokens so far."""

import json
import random
import sys

import uvicorn
from starlette.responses import JSONResponse

from tests.scripted import Script, solve

fields, rng = json.loads(sys.argv[1]), random.Random(0)
slips = fields.pop("slips", 0)
script = Script(**fields, answer=lambda *asked: "-1" if rng.random() < slips else solve(*asked))
app = script.app()
app.add_route("/spent", lambda _: JSONResponse([len(script.requests), script.generated]))
uvicorn.run(app, port=int(sys.argv[-1]), log_level="critical", timeout_keep_alive=600)
