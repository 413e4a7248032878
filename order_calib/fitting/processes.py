"""Keeps the processes of a `torch.distributed` group in step, through errors too."""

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
    cause = None
    try:
        outcome: Any = work()
    except Exception as error:
        # The error itself may not survive pickling, so a plain one stands in for it.
        cause = error
        rank = distributed.get_rank(group)
        outcome = RuntimeError(f"Rank {rank}: {type(error).__name__}: {error}")
        for kind in (TypeError, ValueError):
            if isinstance(error, kind):
                outcome = kind(f"Rank {rank}: {error}")
    outcomes: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(outcomes, outcome, group)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome from cause
    return outcomes
