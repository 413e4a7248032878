"""A scikit-learn classifier that wraps another and calibrates it."""

import math
import warnings
from collections.abc import Sized
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.feature_selection import RFECV
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.model_selection._search import BaseSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array, column_or_1d, get_tags, indexable
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
    process_routing,
)
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from order_calib.fitting.fit import fit
from order_calib.fitting.options import MAX_ROWS

# The logarithms of a probability whose complement rounds to 1, and of the smallest float.
_LOG_SATURATED, _LOG_SMALLEST = -37.0, -745.0
# Of three classes, a positive score for the pair 0-1, 0-2 or 1-2 moves a vote to its first class.
_PAIRS, _VOTES_IF_NEGATIVE = [[1, -1, 0], [1, 0, -1], [0, 1, -1]], [0, 1, 2]


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Fits `estimator` on all rows, and a calibrator on its out-of-fold scores.

    Args:
        estimator: A classifier. One in a `FrozenEstimator` is not trained again, and all rows
            calibrate it, so they must be new to it.
        cv: A number of stratified folds, which keep each of `groups` whole. Or any splitter.
        n_jobs: How many folds are trained at once.
        method, keep_predictions: As in `oc.fit`. Two classes are one score a row.

    Attributes:
        estimator_, response_method_: The fitted classifier, and its method that gives the scores.
        calibrator_: The result of `oc.fit`, with its `report`.
    """

    # Under metadata routing, groups arrive without being asked for.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"groups": True}

    def __init__(
        self,
        estimator: Any,
        *,
        cv: Any = 5,
        n_jobs: int | None = None,
        method: str = "auto",
        keep_predictions: bool | None = None,
    ) -> None:
        self.estimator, self.cv, self.n_jobs = estimator, cv, n_jobs
        self.method, self.keep_predictions = method, keep_predictions

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **fit_params: Any
    ) -> "CalibratedClassifier":
        """`groups` is equal for rows that are not independent. `fit_params` go to the estimator."""
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        weights = None if sample_weight is None else column_or_1d(sample_weight, dtype=float)
        X, y, weights, groups = indexable(X, y, weights, groups)
        frozen = isinstance(self.estimator, FrozenEstimator)
        _check_folds(None if frozen else self.cv, groups)
        params = {} if frozen else self._estimator_params(weights, groups, fit_params)
        estimator = clone(self.estimator).fit(X, y, **params)
        if len(classes := np.asarray(estimator.classes_)) < 2:
            raise ValueError(f"Calibration takes two classes or more, and y has 1 class: {classes}")
        labels, response = _places(y, classes), _choose_response(estimator, X)
        if frozen:
            rows, scores = np.arange(len(y)), _scores(estimator, X, response, classes)
        else:
            rows, scores = self._out_of_fold(X, y, groups, params, response, classes)
        if groups is None and len(np.unique(rows)) < len(rows):
            groups = np.arange(len(y))  # a row that several folds score is one example
        if (
            weights is not None
            and np.array_equal(weights, abs(weights.round()))
            and 0 < weights.sum() <= MAX_ROWS
        ):
            # To scikit-learn, a whole weight is that many copies.
            copies, weights = weights[rows].astype(int), None
            rows, scores = rows.repeat(copies), scores.repeat(copies, 0)
        self.calibrator_ = fit(
            scores,
            labels[rows],
            method=self.method,
            keep_predictions=self.keep_predictions,
            sample_weight=None if weights is None else weights[rows],
            groups=None if groups is None else _safe_indexing(groups, rows),
            probabilities=response == "predict_proba",
            progress=False,
        )
        self.estimator_, self.classes_, self.response_method_ = estimator, classes, response
        return self

    def _estimator_params(self, weights: Any, groups: Any, params: Any) -> dict[str, Any]:
        routing = get_config()["enable_metadata_routing"]
        if groups is not None:
            names = ["groups"] if routing else _keywords_for_groups(self.estimator)
            params = dict.fromkeys(names, groups) | params
        weighted = params if weights is None else params | {"sample_weight": weights}
        if weighted and routing:
            return dict(process_routing(self, "fit", **weighted).estimator.fit)
        if weights is None or has_fit_parameter(self.estimator, "sample_weight"):
            return weighted
        if not any(name.endswith("__sample_weight") for name in params):
            message = "The estimator takes no sample_weight, so only the calibrator is weighted."
            warnings.warn(f"{message} For a pipeline, pass STEP__sample_weight too.", stacklevel=3)
        return params

    def _out_of_fold(self, X: Any, y: Any, groups: Any, *how: Any) -> tuple[Any, Any]:
        splitter = check_cv(self.cv, y, classifier=True)
        if groups is not None and isinstance(self.cv, int | np.integer | None):
            splitter = StratifiedGroupKFold(splitter.n_splits)
        # A fold says nothing about a class that it was not trained on.
        splits = []
        for train, test in splitter.split(X, y, groups):
            seen = np.unique(y[train])
            if len(seen) > 1 and (known := np.isin(y[test], seen)).any():
                splits.append((train, np.arange(len(y))[test][known]))
        if not splits:
            raise ValueError("No fold is trained on the classes that it scores. Shuffle the folds.")
        scores = Parallel(self.n_jobs)(
            delayed(_held_out)(clone(self.estimator), X, y, *split, *how) for split in splits
        )
        rows = np.concatenate([test for _, test in splits])
        order = rows.argsort(kind="stable")  # the fit recognises runs of neighbouring rows
        return rows[order], np.concatenate(scores)[order]

    def _logits(self, X: Any) -> torch.Tensor:
        check_is_fitted(self)
        out = self.calibrator_(_scores(self.estimator_, X, self.response_method_, self.classes_))
        return torch.stack([-out.relu(), out.clamp(max=0)], 1) if out.ndim == 1 else out

    def predict_proba(self, X: Any) -> np.ndarray:
        """One column for each of `classes_`."""
        return self._logits(X).softmax(1).numpy()

    def predict(self, X: Any) -> np.ndarray:
        best = self._logits(X).argmax(1).numpy()
        return self.classes_[best]

    n_features_in_ = property(lambda self: self.estimator_.n_features_in_)
    feature_names_in_ = property(lambda self: self.estimator_.feature_names_in_)

    def get_metadata_routing(self) -> MetadataRouter:
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        fit_to_fit = MethodMapping().add(caller="fit", callee="fit")
        return router.add(estimator=self.estimator, method_mapping=fit_to_fit)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags


def _check_folds(cv: Any, groups: Any) -> None:
    if groups is not None and (missing := pd.isna(np.asarray(groups, object))).any():
        raise ValueError(
            f"groups needs a name for each row, and that of row {missing.argmax()} is missing. "
            "Give a row that belongs to no group a name of its own."
        )
    if isinstance(cv, str):
        raise ValueError(
            f"cv must be a number of folds or a splitter, and it is {cv!r}. To calibrate a trained "
            "model, wrap it in sklearn.frozen.FrozenEstimator and leave out cv."
        )
    if groups is None and get_routing_for_object(cv).consumes("split", ["groups"]):
        raise ValueError(
            f"{type(cv).__name__} needs groups, and fit received none. A search such as "
            "GridSearchCV hands them on only after "
            "sklearn.set_config(enable_metadata_routing=True)."
        )


def _keywords_for_groups(estimator: Any) -> list[str]:
    """The keywords of its `fit` that lead to a splitter, without metadata routing."""
    if isinstance(estimator, Pipeline):
        steps = estimator.steps
        return [f"{name}__{key}" for name, step in steps for key in _keywords_for_groups(step)]
    searches = isinstance(estimator, BaseSearchCV | RFECV)
    return ["groups"] if searches or has_fit_parameter(estimator, "groups") else []


def _places(labels: Any, classes: np.ndarray) -> np.ndarray:
    place = {name: i for i, name in enumerate(classes.tolist())}
    if unknown := list(set(labels.tolist()) - set(place)):
        raise ValueError(f"y holds {unknown[0]!r}, and the estimator's classes are {classes}.")
    return np.array([place[name] for name in labels.tolist()])


def _choose_response(estimator: Any, X: Any) -> str:
    if hasattr(estimator, "decision_function"):
        if len(estimator.classes_) > 2:
            _refuse_pairwise_scores(estimator, X)
        return "decision_function"
    if hasattr(estimator, "predict_log_proba"):
        # Naive Bayes has real scores far past where its probabilities are all 0 and 1.
        with np.errstate(divide="ignore"):
            if -np.inf < estimator.predict_log_proba(X).min() < _LOG_SATURATED:
                return "predict_log_proba"
    return "predict_proba"


def _refuse_pairwise_scores(estimator: Any, X: Any) -> None:
    """Three classes make three pairs, so only the predictions can tell what a column means."""
    scores, classes = np.asarray(estimator.decision_function(X)), np.asarray(estimator.classes_)
    if scores.shape[1:] == classes.shape:
        predicted = _places(np.ravel(estimator.predict(X)), classes)
        agreement = np.mean(_settle_tied_votes(estimator, X, scores).argmax(1) == predicted)
        votes = (scores > 0) @ _PAIRS + _VOTES_IF_NEGATIVE if len(classes) == 3 else scores
        if agreement >= max(0.5, np.mean(votes.argmax(1) == predicted)):
            return
    raise ValueError(
        "decision_function must give one score a class, with the predicted class on top, and this "
        "estimator's does not. If it scores pairs of classes, set decision_function_shape='ovr'."
    )


def _scores(estimator: Any, X: Any, response: str, classes: np.ndarray) -> np.ndarray:
    """A column for each of `classes`, of which the estimator may lack some. Two are one score."""
    with np.errstate(divide="ignore"):
        given = np.asarray(getattr(estimator, response)(X), np.float64)
    if response == "predict_log_proba":  # an underflow is no mask
        given = np.nan_to_num(given, nan=np.nan, neginf=_LOG_SMALLEST)
    if response == "decision_function" and given.ndim == 2:
        given = _settle_tied_votes(estimator, X, given)
    if given.ndim == 1:
        given = np.stack([-given / 2, given / 2], 1)
    scores = np.full((len(given), len(classes)), 0.0 if response == "predict_proba" else -np.inf)
    scores[:, _places(np.asarray(estimator.classes_), classes)] = given
    if len(classes) > 2:
        return scores
    return scores[:, 1] if response == "predict_proba" else scores[:, 1] - scores[:, 0]


def _settle_tied_votes(estimator: Any, X: Any, scores: np.ndarray) -> np.ndarray:
    """Puts the prediction on top where votes tie: `SVC` breaks those ties in two different ways."""
    votes, classes = scores.round(), np.asarray(estimator.classes_)
    are_votes = votes.sum(1) == math.comb(len(classes), 2)
    rows = np.flatnonzero(are_votes & ((votes == votes.max(1, keepdims=True)).sum(1) > 1))
    if len(rows):
        predicted = _places(estimator.predict(_safe_indexing(indexable(X)[0], rows)), classes)
        scores = scores.copy()
        scores[rows, predicted] = np.nextafter(scores[rows].max(1), np.inf)
    return scores


def _held_out(estimator: Any, X: Any, y: Any, train: Any, test: Any, params: Any, *how: Any) -> Any:
    parts = [_safe_indexing(X, rows) for rows in (train, test)]
    if get_tags(estimator).input_tags.pairwise:
        parts = [_safe_indexing(part, train, axis=1) for part in parts]
    sized = {name: value for name, value in params.items() if isinstance(value, Sized)}
    by_row = [name for name, value in sized.items() if len(value) == len(y)]
    params = params | {name: _safe_indexing(params[name], train) for name in by_row}
    return _scores(estimator.fit(parts[0], y[train], **params), parts[1], *how)
