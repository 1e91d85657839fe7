"""A program written against a release keeps working: nothing public ever disappears."""

from pathlib import Path

from tests.release.surface import surface

CORRECTED = {
    # Responses are stored now, so an id that is not known gets the API's own 404.
    "route GET /v1/responses/resp_1 gives 400 (stored response)",
    "error stored response code unsupported",
}


def test_everything_that_a_release_had_is_still_there():
    snapshots = list(Path(__file__).parent.glob("surface-*.txt"))
    released = {line for snapshot in snapshots for line in snapshot.read_text().splitlines()}
    assert len(released) > 5000
    assert sorted(released - CORRECTED - set(surface())) == []
