"""Keeps the processes of a `torch.distributed` group in step, through errors too."""

import builtins
from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

Result = TypeVar("Result")


def rank_in(group: Any) -> int:
    if group is None:
        return 0
    if not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
        raise TypeError(
            "group takes a torch.distributed group of processes, and it is a "
            f"{type(group).__name__}. To name each row's independent example, use groups."
        )
    return distributed.get_rank(group)


def everywhere(group: Any, work: Callable[[], Result]) -> list[Result]:
    """Each rank's result. If any rank fails, all of them raise, so that none is left waiting."""
    if group is None:
        return [work()]
    result, failure, cause = None, None, None
    try:
        result = work()
    except Exception as error:
        # The error itself may not survive pickling.
        failure, cause = (type(error).__name__, str(error)), error
    gathered: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(gathered, (result, failure), group)
    for rank, (_, failed) in enumerate(gathered):
        if failed:
            name, message = failed
            if name in ("TypeError", "ValueError"):
                raise getattr(builtins, name)(f"Rank {rank}: {message}") from cause
            raise RuntimeError(f"Rank {rank}: {name}: {message}") from cause
    return [found for found, _ in gathered]
