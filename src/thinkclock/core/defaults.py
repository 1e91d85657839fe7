"""The defaults that several functions or layers share.

Any other default is written in the signature of its public function.
"""

from typing import Final

SEED: Final = 0

# Planning
K: Final = 3
"""How many attempts at a task must all pass."""
JITTER: Final = 0.0
DEADLINE_FOR: Final = "last-token"

# Measuring and playing
ANSWER_TOKENS: Final = 1024
MAX_THINKING: Final = 16_384
CHECK: Final = True
EXECUTOR: Final = "local"
GPUS: Final = 0

# Measuring
TOLERANCE: Final = 0.05
"""The gap in pass^k that is too small to be worth more tasks."""

# Serving
MAX_IN_FLIGHT: Final = 256
AUDIT: Final = 0.05
"""The share of requests that are audits once self-tuning has settled."""
MAX_BODY_MIB: Final = 4
CLIENT_TIMEOUT_S: Final = 30
