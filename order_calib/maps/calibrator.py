import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from order_calib.data import resemblance
from order_calib.data.arrays import as_scores
from order_calib.data.names import check_columns, checked_names
from order_calib.maps.proportions import Proportions
from order_calib.maps.report import Report
from order_calib.nn.served import KernelMap, Map
from order_calib.ops.serve_rows import Reading
from order_calib.reference.weak_order import MASK_LEVEL
from order_calib.runtime import checks, torch_private
from order_calib.runtime.dispatch import has_values, needs_gradient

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
        thresholds: A dict that is yours to fill, and that is saved with the calibrator. It maps a
            name to a float, or to one float for each class.
        mask_level: A logit at or under this is a mask.
        proportions: What `adapt` needs and sets, or None if an earlier release made the fit.
        lookalike_share: How much of the fitted scores looked like probabilities, or None if served
            scores are not checked for being of the wrong kind.
        score_column: The column that the command fitted one score on, so that it finds it again.
    """

    # Reading a value makes a GPU wait, so there only the first batch is checked.
    _checked_on_a_device = False
    # Once real logits have been served, the calibrator is wired rightly. This is never saved.
    _has_served_logits = False

    def __init__(
        self,
        map: Map,
        num_classes: int,
        dim: int,
        binary: bool,
        probabilities: bool,
        multilabel: bool = False,
        mask_doublings: int = 0,
        class_names: Sequence[str] | None = None,
        report: Report | None = None,
        proportions: Proportions | None = None,
        lookalike_share: float | None = None,
        thresholds: Mapping[str, Any] | None = None,
        score_column: str | None = None,
    ) -> None:
        super().__init__()
        checks.check_count("num_classes", num_classes, 1 if multilabel else 2, checks.MAX_CLASSES)
        checks.check_count("mask_doublings", mask_doublings, 0, MAX_DOUBLINGS)
        self.map = map
        self.num_classes = num_classes
        self.dim = dim
        self.binary = binary
        self.probabilities = probabilities
        self.multilabel = multilabel
        self.mask_doublings = mask_doublings
        self.class_names = checked_names(class_names, num_classes)
        self.report = report
        self.proportions = proportions
        self.lookalike_share = lookalike_share
        self.thresholds = dict(thresholds or {})
        self.score_column = score_column

    @property
    def lone_scores(self) -> bool:
        """Whether each score stands alone: one a row, or one for each label."""
        return self.binary or self.multilabel

    @property
    def mask_level(self) -> float:
        return MASK_LEVEL * 2.0**self.mask_doublings

    # The weights mean something else at another level, so it travels in the state_dict too.
    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.mask_doublings, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        checks.check_count("mask_doublings", int(state), 0, MAX_DOUBLINGS)
        self.mask_doublings = int(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Up to format version 3, a calibrator that no file can hold was pickled without these."""
        super().__setstate__({"thresholds": {}, "score_column": None} | state)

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
        # The kernels take the softmax too, unless a hook or a backward pass needs the logits.
        modules = [self, *torch_private.members(self, ("map",))]
        is_untouched = torch_private.are_untouched(modules, [Calibrator, KernelMap])
        if is_untouched and not needs_gradient(logits):
            return self._serve(logits, True)
        out = self(logits)
        return out.sigmoid() if self.lone_scores else out.softmax(self.dim)

    def _serve(self, x: Any, as_probabilities: bool) -> Tensor:
        if not isinstance(x, Tensor):
            check_columns(x, self.class_names)
        x = as_scores(x, self.multilabel, self.num_classes)
        columns = 1 if self.binary else self.num_classes
        dim = None
        if x.ndim > 1 or columns > 1:
            dim = checks.check_rows("logits", x, self.dim)
            checks.check_classes(x, dim, columns)
        else:
            checks.check_floats("logits", x)
        probabilities = self.probabilities
        if self._looks_at(x):
            if not probabilities:
                self._check_logits(x.detach())
            elif not resemblance.all_in_range(x) and self._has_masks(x.detach()):
                # The kernels know masks only among logits.
                x = resemblance.logarithms(x.to(checks.result_type(x)))
                probabilities = False
            if not x.is_cpu:
                self._checked_on_a_device = True
        fitted, proportions = torch_private.members(self, ("map", "proportions"))
        shift = proportions.shift if proportions is not None and proportions.adapted else None
        reading = Reading(probabilities, self.mask_doublings, as_probabilities)
        return fitted.serve(x, dim if columns > 1 else None, reading, shift)

    def _looks_at(self, x: Tensor) -> bool:
        """Whether this call reads the values of its scores."""
        # In this order, a compiled graph does not depend on what has been served.
        if not has_values(x) or self._has_served_logits:
            return False
        if x.is_cpu:
            return self.probabilities or self.lookalike_share is not None
        is_done = self.lookalike_share is None or self._checked_on_a_device
        return not (is_done or torch_private.is_capturing(x))

    def _rows(self, x: Tensor) -> Tensor:
        """With classes last. A score that stands alone is a row of one."""
        return x[..., None] if self.lone_scores else x.movedim(self.dim, -1)

    def _check_logits(self, x: Tensor) -> None:
        live = resemblance.masks_as_zeros(x)
        if (live.isfinite() & ~resemblance.in_range(live)).any():
            self._has_served_logits = True
        else:
            resemblance.check_served_logits(self._rows(x), self.lookalike_share or 0.0)

    def _has_masks(self, x: Tensor) -> bool:
        """For probabilities that are not all from 0 to 1. It refuses any other cause of that."""
        has_masks = x.is_cpu and not self.lone_scores and bool((x <= MASK_LEVEL).any())
        if self.lookalike_share is not None:
            rows = self._rows(resemblance.masks_as_zeros(x) if has_masks else x)
            resemblance.check_served_probabilities(rows)
        return has_masks

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}, dim={self.dim}, probabilities={self.probabilities}"
