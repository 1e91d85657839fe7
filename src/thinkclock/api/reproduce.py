"""`reproduce`: the reference study."""

from thinkclock.api.results.study import StudyResult
from thinkclock.planning.study import run_study


def reproduce() -> StudyResult:
    """Recompute the reference study, and test which of its claims hold.

    The study asks how the best thinking budget moves with the clock, the latency and the
    deadlines, for 2,000 simulated tasks. It is recomputed with the same clocks and estimators that
    `plan` and `simulate` use. It reads no file and calls no model. In Python, it takes no
    arguments and raises no `InputError`.

    Returns:
        The study's tables, a verdict on each claim, and the same question under other curves and
        deadlines. It prints as those tables, and can save a chart, a report or a table.

    Example:
        >>> import thinkclock
        >>> study = thinkclock.reproduce()
        >>> study.best.filter(table="latency").select("latency_s", "budget").rows()
        [(0.01, 256), (0.02, 192), (0.04, 128), (0.08, 64)]
    """
    return StudyResult(run_study())
