"""The columns that a kind of table has, and where a file's header has them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from thinkclock.core.errors import InputError, listed, quoted, suggestion
from thinkclock.core.notices import Notice

_NEAR_MISS = 0.75
"""The difflib similarity (0 to 1) above which an ignored column is reported as a likely typo."""


def column_key(name: object) -> str:
    """A column's name in the form in which names are compared.

    >>> column_key(" Output Tokens ")
    'output_tokens'
    """
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower())


@dataclass(frozen=True)
class Columns:
    """The columns that a reader wants from a table.

    Attributes:
        required: The columns that the table must have. If there are none, it must have at least
            one of the optional ones.
        optional: The columns that it may have.
        renames: For any of our names, the file's own.
        remedy: What to do about a missing column. `{}` stands for our name of it.
        keep_others: Whether to keep the other cells of a CSV file or a workbook too, as
            `Table.other_cells`.
        keep_rows: Whether to keep each row of a CSV file or a workbook whole, as `Table.rows`.
        aliases: For any of our names, others that will do if the file lacks it, best first.
        stand_ins: For a required column, an optional one that makes it needless.
        may_hold_json: The columns whose cells may be lists or objects, which become their JSON.
        pack: Whether a reader may keep the cells as `Table.packed`, since there may be millions.
    """

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    remedy: str = "rename the one that holds it"
    keep_others: bool = False
    keep_rows: bool = False
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    stand_ins: Mapping[str, str] = field(default_factory=dict)
    may_hold_json: tuple[str, ...] = ()
    pack: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        """Our name of every wanted column."""
        return self.required + self.optional

    def match(self, header: Sequence[object]) -> dict[str, int]:
        """The position of each wanted column that a header has, by our name of it."""
        keys = [column_key(cell) for cell in header]
        positions = {}
        for name in self.names:
            present = [key for key in self._keys(name) if key in keys]
            if present:
                positions[name] = keys.index(present[0])
        return positions

    def lacking(self, found: Mapping[str, int]) -> list[str]:
        """The required columns that neither were found nor have a stand-in that was."""
        absent = [name for name in self.required if name not in found]
        return [name for name in absent if self.stand_ins.get(name) not in found]

    def check_renames(self, kind: str) -> None:
        """Refuse to map a name that is none of ours. `kind` is the table's, for the message."""
        for ours, theirs in self.renames.items():
            if ours in self.names and not theirs:
                raise InputError(f"`columns`: {quoted(ours)} needs a name; write OURS=THEIRS.")
            if ours not in self.names:
                raise InputError(
                    f"`columns`: {quoted(ours)} is not a {kind} column; write OURS=THEIRS, where "
                    f"OURS is one of {listed(self.names, len(self.names))}."
                    + suggestion(ours, self.names)
                )

    def check(self, header: Sequence[object], source: str) -> list[Notice]:
        """Refuse a header that lacks or repeats a column.

        Args:
            header: The names in the file.
            source: The file, for messages.

        Returns:
            A warning for each ignored column that looks like a misspelling of a wanted one.
        """
        found = self.match(header)
        found_keys = {column_key(header[at]) for at in found.values()}
        in_file = [str(cell).strip() for cell in header if cell]
        ignored = [name for name in in_file if column_key(name) not in found_keys]

        for name in self._needed(found):
            if name not in found:
                theirs = self.renames.get(name, name)
                raise InputError(
                    f"{source} has no column {quoted(theirs)}, only {listed(map(quoted, in_file))};"
                    f" {self.remedy.format(name)}.{suggestion(theirs, ignored)}"
                )

        keys = [column_key(cell) for cell in header]
        for name, at in found.items():
            if keys.count(keys[at]) > 1:
                raise InputError(f"{source} has two columns named {quoted(name)}; remove one.")

        absent = [name for name in self.optional if name not in found]
        return _near_misses(ignored, absent, source)

    def _needed(self, found: Mapping[str, int]) -> list[str]:
        """The columns whose absence is an error, given those that were found."""
        needed = [*self.renames, *self.lacking(found)]
        if not self.required and not found:
            needed.extend(self.optional)
        return needed

    def _keys(self, name: str) -> tuple[str, ...]:
        """The keys under which the file may have one of our columns, best first."""
        if name in self.renames:
            return (column_key(self.renames[name]),)
        # A column that the user has mapped to one of ours is not taken for another by its alias.
        mapped = {column_key(theirs) for theirs in self.renames.values()}
        return (name, *(alias for alias in self.aliases.get(name, ()) if alias not in mapped))


def _near_misses(ignored: Sequence[str], absent: Sequence[str], source: str) -> list[Notice]:
    """A warning for each ignored column whose name is close to that of an absent one."""
    warnings = []
    for name in ignored:
        close = get_close_matches(column_key(name), absent, n=1, cutoff=_NEAR_MISS)
        if close:
            warnings.append(Notice("column_misspelt", file=source, column=name, like=close[0]))
    return warnings
