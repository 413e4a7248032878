"""Options that name columns: what the user's select, and those that a question offers."""

import re
import shlex
from collections.abc import Sequence

from order_calib.cli import names
from order_calib.cli.tables.table import Column, Columns, Table, listed, names_of

# A name that an option can hold as it is. Any other column goes by its number.
_PLAIN_NAME = r"\w([\w.:\[\]()-]| \b)*"


def select(tables: Sequence[Table], choices: Sequence[str]) -> Columns:
    """Columns by name, by number from 0, or by a pattern with `*`, in lists with commas."""
    found = []
    for choice in choices:
        if columns := [column for table in tables for column in _matches(table, choice)]:
            found += columns
        elif "," in choice:
            found += select(tables, choice.split(","))
        else:
            has = " ".join(f"{table.path} has {listed(table.columns)}." for table in tables)
            raise ValueError(f"There is no column {choice!r}. {has}")
    return list(dict.fromkeys(found))


def _matches(table: Table, choice: str) -> Columns:
    columns = table.columns
    for spell in (str.strip, names.fold):
        if found := [column for column in columns if spell(column.name) == spell(choice)]:
            return found
    if re.fullmatch(r"\s*-?[0-9]+\s*", choice) and -len(columns) <= int(choice) < len(columns):
        return [columns[int(choice)]]
    pattern = re.escape(names.fold(choice)).replace(r"\*", ".*")
    return by_number([c for c in columns if re.fullmatch(pattern, names.fold(c.name))])


def by_name(wanted: Sequence[str], columns: Columns) -> Columns:
    """A column of its own for each name, or else nothing."""
    found = names.find(wanted, names_of(columns))
    return [columns[i] for i in found] if len(set(found) - {-1}) == len(wanted) else []


def by_number(columns: Columns) -> Columns:
    """In the order of the numbers in their names, if the names differ in nothing else."""
    numbers = names.numbers(names_of(columns))
    if not numbers:
        return columns
    return sorted(columns, key=dict(zip(columns, numbers, strict=True)).__getitem__)


def option(role: str, table: Table, *columns: Column) -> str:
    """The option that gives these columns a role, quoted for a shell."""
    choice = re.sub(r"\d+", "*", columns[0].name.strip())
    if len(columns) <= names.MOST_LISTED or _matches(table, choice) != list(columns):
        choice = ",".join(_choice(table, column) for column in columns)
    return f"{names.OPTIONS[role][0]} {shlex.quote(choice)}"


def _choice(table: Table, column: Column) -> str:
    name = column.name.strip()
    return name if re.fullmatch(_PLAIN_NAME, name) else str(table.columns.index(column))


def question(table: Table, text: str, *answers: str) -> ValueError:
    return ValueError(f"{table.path}: {text} Add {' or '.join(answers[: names.MOST_LISTED])}")
