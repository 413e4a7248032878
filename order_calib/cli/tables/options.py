"""From an option to the columns that it names, and from columns to an option to paste."""

import re
import shlex
from collections.abc import Sequence

from order_calib.cli import names
from order_calib.cli.tables.table import Column, Table


def select(tables: Sequence[Table], wanted: Sequence[str]) -> list[Column]:
    """Columns by name, by number from 0, or by a pattern with `*`, in lists with commas."""
    found: list[Column] = []
    for choice in wanted:
        for part in [choice] if any(_matches(t, choice) for t in tables) else choice.split(","):
            if not (columns := [column for table in tables for column in _matches(table, part)]):
                has = " ".join(f"{table.path} has {listed(table.columns)}." for table in tables)
                raise ValueError(f"There is no column {part!r}. {has}")
            found += columns
    return list(dict.fromkeys(found))


def _matches(table: Table, choice: str) -> list[Column]:
    columns = table.columns
    for spell in (str.strip, names.fold):
        if found := [column for column in columns if spell(column.name) == spell(choice)]:
            return found
    if re.fullmatch(r"-?[0-9]+", choice.strip()) and -len(columns) <= int(choice) < len(columns):
        return [columns[int(choice)]]
    pattern = ".*".join(map(re.escape, names.fold(choice).split("*")))
    return by_number([c for c in columns if re.fullmatch(pattern, names.fold(c.name))])


def by_number(columns: list[Column]) -> list[Column]:
    numbers = names.numbers([column.name for column in columns]) or range(len(columns))
    return [columns[i] for i in sorted(range(len(columns)), key=numbers.__getitem__)]


def listed(columns: Sequence[Column]) -> str:
    return names.listed([column.name for column in columns])


def option(role: str, table: Table, *columns: Column) -> str:
    """The option that gives these columns a role, quoted for a shell."""
    own = [column.name.strip() for column in columns]
    pattern = re.sub(r"\d+", "*", own[0])
    if len(own) > names.MOST_LISTED and _matches(table, pattern) == list(columns):
        return f"{names.OPTIONS[role][0]} {shlex.quote(pattern)}"
    for i, column in enumerate(columns):
        if not re.fullmatch(r"\w([\w.:\[\]()-]| \b)*", own[i]):
            own[i] = str(table.columns.index(column))
    return f"{names.OPTIONS[role][0]} {shlex.quote(','.join(own))}"


def question(table: Table, text: str, answers: Sequence[str]) -> ValueError:
    return ValueError(f"{table.path}: {text} Add {' or '.join(answers[: names.MOST_LISTED])}")
