from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def with_progress(
    items: Iterable[Item], title: str, show: bool | None, **options: Any
) -> Iterable[Item]:
    """If `show` is None, the bar appears on a terminal only, and only after a second."""
    disable, delay = (None, 1) if show is None else (not show, 0)
    return tqdm(items, title, leave=False, disable=disable, delay=delay, **options)
