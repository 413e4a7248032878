"""A scikit-learn classifier that wraps another and calibrates it."""

import math
import warnings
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
from sklearn.utils.metaestimators import _safe_split
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import (
    _check_method_params,
    _check_sample_weight,
    check_is_fitted,
    has_fit_parameter,
)

from order_calib.fitting.fit import fit
from order_calib.fitting.options import MAX_ROWS

# The logarithm of a probability whose complement rounds to 1.
_LOG_SATURATED = -37.0
# The logarithm of the smallest float.
_LOG_SMALLEST = -745.0
# Three classes have these votes if the scores of the pairs 0-1, 0-2 and 1-2 are all negative. A
# positive score moves the pair's vote to its first class.
_VOTES_IF_NEGATIVE = [0, 1, 2]
_MOVED_VOTES = [[1, -1, 0], [1, 0, -1], [0, 1, -1]]


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, BaseEstimator):
    """Fits `estimator` on all rows, and a calibrator on its out-of-fold scores.

    Args:
        estimator: A classifier. One in a `FrozenEstimator` is not trained again, and all rows
            calibrate it, so they must be new to it.
        cv: A number of stratified folds, which keep each of `groups` whole. Or any splitter.
        n_jobs: How many folds are trained at once.
        method, keep_predictions: As in `oc.fit`. Two classes are one score a row.

    Attributes:
        estimator_: The fitted classifier.
        response_method_: The name of its method that gives the scores.
        calibrator_: The result of `oc.fit`. Its `class_names` are `classes_`, as text.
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
        self.estimator = estimator
        self.cv = cv
        self.n_jobs = n_jobs
        self.method = method
        self.keep_predictions = keep_predictions

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **fit_params: Any
    ) -> "CalibratedClassifier":
        """`groups` is equal for rows that are not independent. `fit_params` go to the estimator."""
        y = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y")
        X, y, groups = indexable(X, y, groups)
        weights = None if sample_weight is None else _check_sample_weight(sample_weight, y)
        frozen = isinstance(self.estimator, FrozenEstimator)
        _check_folds(None if frozen else self.cv, groups)
        params = {} if frozen else self._estimator_params(weights, groups, fit_params)
        estimator = clone(self.estimator).fit(X, y, **params)
        classes = np.asarray(estimator.classes_)
        if len(classes) < 2:
            raise ValueError(f"Calibration takes two classes or more, and y has 1 class: {classes}")
        labels = _places(y, classes)
        response = _choose_response(estimator, X)

        # `rows` says which row of X each row of `scores` is for.
        if frozen:
            rows = np.arange(len(y))
            scores = _scores(estimator, X, response, classes)
        else:
            rows, scores = self._out_of_fold(X, y, groups, params, response, classes)
        if groups is None and len(np.unique(rows)) < len(rows):
            groups = np.arange(len(y))  # a row that several folds score is one example
        if weights is not None and _are_copies(weights):
            copies = weights[rows].astype(int)
            rows, scores = rows.repeat(copies), scores.repeat(copies, 0)
            weights = None
        self.calibrator_ = fit(
            scores,
            labels[rows],
            method=self.method,
            keep_predictions=self.keep_predictions,
            sample_weight=None if weights is None else weights[rows],
            groups=None if groups is None else _safe_indexing(groups, rows),
            probabilities=response == "predict_proba",
            class_names=list(map(str, classes)),
            progress=False,
        )
        self.estimator_ = estimator
        self.classes_ = classes
        self.response_method_ = response
        return self

    def _estimator_params(self, weights: Any, groups: Any, params: Any) -> dict[str, Any]:
        """The keywords for the estimator's `fit`, with the weights and groups that it takes."""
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
            warnings.warn(
                "The estimator takes no sample_weight, so only the calibrator is weighted. For a "
                "pipeline, pass STEP__sample_weight too.",
                stacklevel=3,
            )
        return params

    def _out_of_fold(
        self, X: Any, y: Any, groups: Any, params: Any, response: str, classes: Any
    ) -> tuple[Any, Any]:
        """The rows that some fold scores, in their order, and those scores."""
        splitter = check_cv(self.cv, y, classifier=True)
        if groups is not None and isinstance(self.cv, int | np.integer | None):
            splitter = StratifiedGroupKFold(splitter.n_splits)
        splits = []
        for train, test in splitter.split(X, y, groups):
            # A fold says nothing about a class that it was not trained on.
            seen = np.unique(y[train])
            scored = np.arange(len(y))[test][np.isin(y[test], seen)]
            if len(seen) > 1 and len(scored):
                splits.append((train, scored))
        if not splits:
            raise ValueError("No fold is trained on the classes that it scores. Shuffle the folds.")

        def held_out(estimator: Any, X: Any, train: Any, test: Any) -> Any:
            own_params = _check_method_params(X, params, train)
            estimator.fit(*_safe_split(estimator, X, y, train), **own_params)
            X_test, _ = _safe_split(estimator, X, y, test, train)
            return _scores(estimator, X_test, response, classes)

        scores = Parallel(self.n_jobs)(
            delayed(held_out)(clone(self.estimator), X, *split) for split in splits
        )
        rows = np.concatenate([test for _, test in splits])
        order = rows.argsort(kind="stable")  # the fit recognises runs of neighbouring rows
        return rows[order], np.concatenate(scores)[order]

    def _logits(self, X: Any) -> torch.Tensor:
        """One column for each of `classes_`, with the largest at 0 if there are two."""
        check_is_fitted(self)
        out = self.calibrator_(_scores(self.estimator_, X, self.response_method_, self.classes_))
        return torch.stack([-out, out], 1).clamp(max=0) if out.ndim == 1 else out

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


def _are_copies(weights: Any) -> bool:
    """To scikit-learn, a whole weight is that many copies. More than a fit takes stay weights."""
    return np.array_equal(weights, abs(weights.round())) and 0 < weights.sum() <= MAX_ROWS


def _keywords_for_groups(estimator: Any) -> list[str]:
    """The keywords of its `fit` that lead to a splitter, without metadata routing."""
    if isinstance(estimator, Pipeline):
        return [
            f"{name}__{keyword}"
            for name, step in estimator.steps
            for keyword in _keywords_for_groups(step)
        ]
    searches = isinstance(estimator, BaseSearchCV | RFECV)
    return ["groups"] if searches or has_fit_parameter(estimator, "groups") else []


def _places(labels: Any, classes: Any) -> np.ndarray:
    """Where each label stands among the classes."""
    place = {name: i for i, name in enumerate(classes)}
    try:
        return np.array([place[name] for name in np.ravel(labels).tolist()])
    except KeyError as unknown:
        raise ValueError(f"y holds {unknown}, and the estimator's classes are {classes}.") from None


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
    scores = np.asarray(estimator.decision_function(X))
    count = len(estimator.classes_)
    if scores.shape[1:] == (count,):
        predicted = _places(estimator.predict(X), estimator.classes_)
        right_as_classes = np.mean(_settle_tied_votes(estimator, X, scores).argmax(1) == predicted)
        votes = (scores > 0) @ _MOVED_VOTES + _VOTES_IF_NEGATIVE if count == 3 else scores
        right_as_pairs = np.mean(votes.argmax(1) == predicted)
        if right_as_classes >= max(0.5, right_as_pairs):
            return
    raise ValueError(
        "decision_function must give one score a class, with the predicted class on top, and this "
        "estimator's does not. If it scores pairs of classes, set decision_function_shape='ovr'."
    )


def _scores(estimator: Any, X: Any, response: str, classes: Any) -> np.ndarray:
    """A column for each of `classes`, of which the estimator may lack some. Two are one score."""
    with np.errstate(divide="ignore"):
        given = np.asarray(getattr(estimator, response)(X), np.float64)
    if given.ndim == 1:
        given = np.stack([-given, given], 1) / 2
    elif response == "decision_function":
        given = _settle_tied_votes(estimator, X, given)
    elif response == "predict_log_proba":  # an underflow is no mask
        given = np.where(given == -np.inf, _LOG_SMALLEST, given)
    are_probabilities = response == "predict_proba"
    scores = np.full((len(given), len(classes)), 0.0 if are_probabilities else -np.inf)
    scores[:, _places(estimator.classes_, classes)] = given
    if len(classes) > 2:
        return scores
    return scores[:, 1] if are_probabilities else scores[:, 1] - scores[:, 0]


def _settle_tied_votes(estimator: Any, X: Any, scores: np.ndarray) -> np.ndarray:
    """Puts the prediction on top where votes tie: `SVC` breaks those ties in two different ways."""
    votes = scores.round()
    are_votes = votes.sum(1) == math.comb(scores.shape[1], 2)
    leaders = (votes == votes.max(1, keepdims=True)).sum(1)
    rows = np.flatnonzero(are_votes & (leaders > 1))
    if len(rows):
        predicted = estimator.predict(_safe_indexing(indexable(X)[0], rows))
        scores = scores.copy()
        columns = _places(predicted, estimator.classes_)
        scores[rows, columns] = np.nextafter(scores[rows].max(1), np.inf)
    return scores
