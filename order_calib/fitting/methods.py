"""The table of methods. A new one is a `Family` and a row here."""

from typing import NamedTuple

from order_calib.fitting.families import affine, class_stage, curves, diagonal, networks, slopes
from order_calib.fitting.families.temperature import TemperatureAlone
from order_calib.fitting.family import Family, Settings


class Method(NamedTuple):
    family: type[Family]
    # The keywords of `fit` that only some methods take.
    keywords: tuple[str, ...]
    # The families that stand in for it: with `hidden` or `protocol`; for one score, two columns or
    # many labels; for many labels alone; and with `keep_predictions=False`.
    paper: type[Family] | None = None
    two_sided: type[Family] | None = None
    many_labels: type[Family] | None = None
    freed: type[Family] | None = None

    def choose(self, settings: Settings, num_classes: int, multilabel: bool) -> type[Family]:
        for family, applies in [
            (self.paper, settings.hidden is not None or settings.protocol is not None),
            (self.many_labels, multilabel),
            (self.two_sided, multilabel or num_classes == 2),
            (self.freed, settings.keep_predictions is False),
        ]:
            if family and applies:
                return family
        return self.family


_NETWORK, _AFFINE = ("hidden", "protocol"), ("penalty", "protocol")

METHODS = {
    "auto": Method(
        slopes.Both, ("head", "multilabel"), two_sided=curves.Either, freed=class_stage.Stage
    ),
    "temperature": Method(
        TemperatureAlone, ("protocol", "multilabel"), many_labels=curves.Straight
    ),
    "diag": Method(diagonal.Diag, _NETWORK),
    "oi": Method(slopes.Invariant, ("head", *_NETWORK), networks.Invariant, curves.SignKept),
    "op": Method(slopes.ByClass, ("head", *_NETWORK), networks.ByClass, curves.SignKept),
    "vector": Method(affine.Vector, _AFFINE),
    "matrix": Method(affine.Matrix, _AFFINE),
    "dirichlet": Method(affine.Dirichlet, _AFFINE),
    "unconstrained": Method(networks.Perceptron, _NETWORK),
}
