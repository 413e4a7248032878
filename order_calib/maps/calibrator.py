import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from order_calib import checks, labelled, torch_private
from order_calib.maps.class_stage import ClassStage
from order_calib.maps.curves import Curves
from order_calib.maps.rank_slopes import RankSlopes
from order_calib.maps.report import Report
from order_calib.nn.diagonal import TableMap
from order_calib.ops.cumsum_unsort import cumsum_unsort
from order_calib.ops.serve_rows import Reading
from order_calib.ops.sort import sort
from order_calib.reference.curve import LEAST_PROBABILITY
from order_calib.reference.weak_order import MASK_LEVEL

# A mask level is -65504 doubled up to this often, which stays above every type's minimum but one.
MAX_DOUBLINGS = 110


class Calibrator(nn.Module):
    """What `fit` returns: a module from a classifier's scores to calibrated logits.

    It takes scores as they were given to `fit`: logits or probabilities, with classes along `dim`
    or one score a row, in any float type.

    Attributes:
        map: The fitted map, which takes logits along the last axis.
        report: What the fit chose, and how well that did.
        class_names: One for each class, if the fit was given them.
        mask_level: A logit at or under this is a mask.
    """

    def __init__(
        self,
        map: nn.Module,
        num_classes: int,
        dim: int,
        binary: bool,
        probabilities: bool,
        multilabel: bool = False,
        mask_doublings: int = 0,
        class_names: Sequence[str] | None = None,
        report: Report | None = None,
    ) -> None:
        super().__init__()
        checks.check_count("num_classes", num_classes, 1 if multilabel else 2, checks.MAX_CLASSES)
        checks.check_count("mask_doublings", mask_doublings, 0, MAX_DOUBLINGS)
        self.map, self.num_classes, self.dim = map, num_classes, dim
        self.binary, self.probabilities, self.multilabel = binary, probabilities, multilabel
        self.mask_doublings, self.report = mask_doublings, report
        self.class_names = checked_names(class_names, num_classes)

    @property
    def mask_level(self) -> float:
        return MASK_LEVEL * 2.0**self.mask_doublings

    # The weights mean something else at another level, so it travels in the state_dict too.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.mask_doublings, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        checks.check_count("mask_doublings", int(state), 0, MAX_DOUBLINGS)
        self.mask_doublings = int(state)

    # Pickling goes through the file's bytes. A copy need not, and keeps hooks and gradients.
    def __copy__(self) -> "Calibrator":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Calibrator":
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def forward(self, logits: Any) -> Tensor:
        return self._serve(logits, False)

    def predict_proba(self, logits: Any) -> Tensor:
        """Probabilities in the shape of `logits`. For one score a row, that of class 1."""
        if torch_private.has_forward_hooks(self):
            return self._probabilities(self(logits))
        return self._serve(logits, True)

    def _serve(self, logits: Any, as_probabilities: bool) -> Tensor:
        x, fitted = labelled.as_scores(logits), self.map
        lone = self.binary or self.multilabel
        dim = None
        if not (lone and x.ndim <= 1 and (self.binary or self.num_classes == 1)):
            dim = checks.check_rows("logits", x, self.dim)
            checks.check_classes(x, dim, 1 if self.binary else self.num_classes)
        # The minimum of float16 is a mask at any level.
        level = MASK_LEVEL if x.dtype == torch.float16 else self.mask_level
        if isinstance(fitted, (RankSlopes, ClassStage)) or (lone and isinstance(fitted, Curves)):
            return fitted.serve(x, dim, Reading(self.probabilities, level, as_probabilities))  # type: ignore[arg-type]
        if dim is None or self.binary:
            pair = self._rows(labelled.two_columns(x, self.probabilities), level)
            out = pair[..., 1] - pair[..., 0]
        else:
            out = self._rows(x.movedim(dim, -1), level).movedim(-1, dim).contiguous()
        return self._probabilities(out) if as_probabilities else out

    def _probabilities(self, out: Tensor) -> Tensor:
        return out.sigmoid() if self.binary or self.multilabel else out.softmax(self.dim)

    def _rows(self, x: Tensor, level: float) -> Tensor:
        x = strict_log(x) if self.probabilities else x
        if isinstance(self.map, Curves):
            return self.map.of_two_columns(x, level)
        out = self.map(_shrunk(x, self.mask_doublings, level) if self.mask_doublings else x)
        if isinstance(self.map, TableMap):
            # The other maps put the top at zero themselves.
            out = out - out.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(out.dtype).min)
        return out

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}, dim={self.dim}, probabilities={self.probabilities}"


def checked_names(names: Sequence[Any] | None, num_classes: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    texts = tuple(map(str, names))
    if isinstance(names, str) or len(texts) != num_classes or len(set(texts)) < num_classes:
        raise ValueError(
            f"class_names needs {num_classes} different names, one for each class, and it is "
            f"{names!r:.200}."
        )
    return texts


def strict_log(probabilities: Tensor) -> Tensor:
    """The logarithm along the last axis, in strict order. Zeros are a finite tie at the bottom.

    A plain logarithm merges neighbouring floats, so this walks down the row with its secants. A row
    with a negative entry, which cannot be probabilities, becomes NaN.
    """
    values, indices = sort(probabilities)
    logs = torch.where(values < 0, math.nan, values.clamp(min=LEAST_PROBABILITY).log())
    # Scaled up, no gap is so small that its secant overflows.
    scaled = values * 2.0**64
    gaps = scaled[..., :-1] - scaled[..., 1:]
    secants = (logs[..., :-1] - logs[..., 1:]) / torch.where(gaps > 0, gaps, 1.0)
    return cumsum_unsort(scaled, indices, torch.cat([secants, logs[..., :1]], -1))


def _shrunk(x: Tensor, halvings: int, level: float) -> Tensor:
    """Brings a lower mask level to that of `oc.nn`, in strict order even through underflow."""
    values, indices = sort(x)
    factor = 2.0**-halvings
    m = torch.cat([torch.full_like(values[..., 1:], factor), values[..., :1] * factor], -1)
    out = cumsum_unsort(torch.where(values <= level, -math.inf, values), indices, m)
    return torch.where(x <= level, x.detach().to(out.dtype), out)
