"""Whatever a user hands to `plan`, as one set of trials."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from thinkclock.core.errors import InputError
from thinkclock.core.trials import Trials
from thinkclock.formats.tables import from_frame, read_table
from thinkclock.formats.trials import to_trials, trial_columns


def read_trials(sources: Sequence[object], renames: Mapping[str, str]) -> Trials:
    """Each source is a path or a data frame."""
    if not sources:
        raise InputError("No trials were given; name at least one file.")
    columns = trial_columns(renames)
    return to_trials(
        [
            read_table(Path(source), columns)
            if isinstance(source, str | os.PathLike)
            else from_frame(source, columns)
            for source in sources
        ]
    )
