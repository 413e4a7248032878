"""Opens the pickles of version 1, which hold each module's attributes and not a file."""

import sys
import types
from typing import Any

from torch import nn

from order_calib.maps.built import built
from order_calib.maps.report import Report
from order_calib.storage.architecture import BY_NAME, KEYWORDS
from order_calib.storage.older import blend
from order_calib.storage.older.keywords import added_keywords, added_tensors


class _Module(nn.Module):
    """Stands in for a class of version 1 while it is unpickled, and then becomes today's."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        name = type(self).__name__
        kind = BY_NAME[name]
        vars(self).update(added_keywords(name, state))
        keywords = {key: getattr(self, key) for key in KEYWORDS[kind]}
        trainable = {key: p.requires_grad for key, p in self.named_parameters()}
        tensors = self.state_dict(keep_vars=True) | added_tensors(name)
        module = built(lambda: kind(**keywords), tensors)
        for key, parameter in module.named_parameters():
            parameter.requires_grad_(trainable[key])
        if "report" in state:
            module.report = state["report"]
        self.__class__ = kind  # type: ignore[assignment]
        self.__dict__ = vars(module.train(self.training))


class _Report:
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Report(**state)))
        self.__class__ = Report  # type: ignore[assignment]


# The classes that those pickles name, and where. Those of `oc.nn` have not moved.
_STAND_INS = [
    ("order_calib.fitting.calibrator", "Calibrator", _Module),
    ("order_calib.fitting.blend", "Blend", _Module),
    ("order_calib.fitting.blend", "RankNetwork", _Module),
    ("order_calib.fitting.ensemble", "Ensemble", _Module),
    ("order_calib.fitting.baselines", "Affine", _Module),
    ("order_calib.fitting.baselines", "Unconstrained", _Module),
    ("order_calib.fitting.report", "Report", _Report),
]


def register() -> None:
    for path, name, base in _STAND_INS:
        module = sys.modules.setdefault(path, types.ModuleType(path))
        setattr(module, name, type(name, (base,), {}))
    # Version 3 named this in the pickle of a calibrator that no file can hold.
    sys.modules["order_calib.storage.blend"] = blend
