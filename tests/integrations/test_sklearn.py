import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from sklearn.base import clone
from sklearn.datasets import load_digits, make_classification
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    GroupKFold,
    KFold,
    RepeatedKFold,
    TimeSeriesSplit,
    cross_val_predict,
    cross_val_score,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import order_calib as oc
from order_calib.integrations.sklearn import CalibratedClassifier

FOREST = RandomForestClassifier(10, random_state=0)


def data(classes=3, rows=300):
    return make_classification(rows, 8, n_informative=5, n_classes=classes, random_state=0)


def quick(estimator, **options):
    return CalibratedClassifier(estimator, method="temperature", **options)


@parametrize_with_checks([CalibratedClassifier(LogisticRegression(), cv=3)])
def test_the_checks_of_scikit_learn(estimator, check):
    check(estimator)


def test_the_package_imports_neither_library():
    code = (
        "import sys, order_calib.integrations; print({'sklearn', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("estimator", "response"), [(LinearSVC(), "decision_function"), (FOREST, "predict_proba")]
)
def test_it_is_the_fit_of_out_of_fold_scores(estimator, response, classes):
    X, y = data(classes)
    weights = np.linspace(0.5, 2, len(y))
    model = CalibratedClassifier(estimator).fit(X, y, sample_weight=weights)

    def columns(scores):
        return scores[:, 1] if scores.shape[1:] == (2,) else scores

    held_out = cross_val_predict(
        estimator, X, y, method=response, params={"sample_weight": weights}
    )
    calibrator = oc.fit(
        columns(held_out), y, sample_weight=weights, probabilities=response == "predict_proba"
    )
    scores = getattr(clone(estimator).fit(X, y, sample_weight=weights), response)(X)
    assert (model.response_method_, model.calibrator_.binary) == (response, classes == 2)
    np.testing.assert_allclose(
        columns(model.predict_proba(X)), calibrator.predict_proba(columns(scores)), atol=1e-9
    )


def test_naive_bayes_is_read_past_the_underflow_of_its_probabilities():
    X, y = load_digits(return_X_y=True)
    model = CalibratedClassifier(GaussianNB()).fit(X[::2], y[::2])
    assert model.response_method_ == "predict_log_proba"
    assert log_loss(y[1::2], model.predict_proba(X[1::2])) < 0.8
    assert (model.predict(X) == model.estimator_.predict(X)).all()


def test_a_frozen_estimator_is_not_trained_and_keeps_its_classes():
    X, y = data()
    names = np.array(["cat", "dog", "eel"])[y]
    trained = LogisticRegression().fit(X[:150], names[:150])
    weights, rows = trained.coef_.copy(), 150 + np.flatnonzero(y[150:] != 1)
    model = quick(FrozenEstimator(trained)).fit(X[rows], names[rows])
    expected = oc.fit(trained.decision_function(X[rows]), y[rows], method="temperature")
    assert (trained.coef_ == weights).all()
    assert model.classes_.tolist() == list(model.calibrator_.class_names) == ["cat", "dog", "eel"]
    assert model.calibrator_.report.temperature == expected.report.temperature
    with pytest.raises(ValueError, match="y holds 'fox'"):
        model.fit(X[:2], ["cat", "fox"])


@pytest.mark.filterwarnings("ignore:The least populated")
@pytest.mark.parametrize("estimator", [LinearSVC(), FOREST, GaussianNB()])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_class_that_a_fold_lacks(estimator, classes):
    X, y = data(classes)
    y = np.where(np.arange(len(y)) == 0, -1, y)  # the first column, so that the others move
    model = CalibratedClassifier(estimator).fit(X, y)
    assert model.calibrator_.report.rows == len(y) - 1
    assert model.calibrator_.report.metrics["result"]["nll"] < 0.85 * np.log(classes)
    np.testing.assert_allclose(model.predict_proba(X).sum(1), 1)


def test_folds_that_share_no_class_with_their_rows_are_refused():
    with pytest.raises(ValueError, match="Shuffle the folds"):
        quick(LinearSVC(), cv=KFold(3)).fit(data()[0], np.arange(300) // 100)


def test_groups_stay_whole_in_the_folds_and_reach_the_fit():
    X, y = data(rows=100)
    y = np.where(np.arange(100) % 2, y, np.arange(100) % 3)
    X, y, groups = np.tile(X, (4, 1)), np.tile(y, 4), [f"person {i % 100}" for i in range(400)]
    model = quick(KNeighborsClassifier(1)).fit(X, y, groups=groups)
    assert model.calibrator_.report.examples == 100
    assert model.predict_proba(X).max() < 0.8  # a copy in another fold would make it certain


def test_splitters_that_are_no_partition():
    X, y = data()
    repeated = RepeatedKFold(n_splits=3, n_repeats=2, random_state=0)
    report = quick(LinearSVC(), cv=repeated).fit(X, y).calibrator_.report
    assert (report.rows, report.examples) == (600, 300)
    assert quick(LinearSVC(), cv=TimeSeriesSplit(2)).fit(X, y).calibrator_.report.rows == 200


def test_a_precomputed_kernel_and_scores_of_pairs():
    X, y = data()
    np.testing.assert_allclose(
        quick(SVC(kernel="precomputed")).fit(X @ X.T, y).predict_proba(X @ X.T),
        quick(SVC(kernel="linear")).fit(X, y).predict_proba(X),
        atol=1e-2,
    )
    pairs = make_pipeline(SVC(decision_function_shape="ovo")).fit(X, y)
    for estimator in (pairs, FrozenEstimator(pairs)):
        with pytest.raises(ValueError, match="decision_function_shape='ovr'"):
            quick(estimator).fit(X, y)


def test_weights_reach_the_step_of_a_pipeline():
    X, y = data()
    weights = 1 + 5.0 * (y == 0)
    expected = quick(LinearSVC()).fit(X, y, weights).predict_proba(X)
    with pytest.warns(UserWarning, match="only the calibrator is weighted"):
        quick(make_pipeline(LinearSVC())).fit(X, y, weights)
    named = quick(make_pipeline(LinearSVC())).fit(X, y, weights, linearsvc__sample_weight=weights)
    np.testing.assert_allclose(named.predict_proba(X), expected)
    with sklearn.config_context(enable_metadata_routing=True):
        inner = quick(make_pipeline(LinearSVC().set_fit_request(sample_weight=True)))
        outer = make_pipeline(inner.set_fit_request(sample_weight=True))
        np.testing.assert_allclose(
            outer.fit(X, y, sample_weight=weights).predict_proba(X), expected
        )


@pytest.mark.parametrize("weight", [1, 0.5])
def test_one_weight_stands_for_every_row(weight):
    X, y = data()
    expected = quick(LinearSVC()).fit(X, y, np.full(len(y), weight)).predict_proba(X)
    np.testing.assert_array_equal(quick(LinearSVC()).fit(X, y, weight).predict_proba(X), expected)


class ChecksItsRows(GaussianNB):
    def fit(self, X, y, by_row=None, whole=None):
        assert (by_row.toarray() == X).all() and whole.shape == (2, 2)
        return super().fit(X, y)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_a_sparse_keyword_of_fit_is_split_with_the_rows(kind):
    X, y = data()
    model = quick(ChecksItsRows()).fit(X, y, by_row=kind(X), whole=kind(np.eye(2)))
    assert model.calibrator_.report.rows == len(y)


def test_classes_that_are_numbers_name_the_calibrators_columns():
    X, y = data()
    model = quick(LinearSVC()).fit(X, np.array([2, -100, 1])[y])
    expected = quick(LinearSVC()).fit(X, np.array([2, 0, 1])[y])
    assert model.calibrator_.class_names == ("-100", "1", "2")
    np.testing.assert_array_equal(model.predict_proba(X), expected.predict_proba(X))


def test_frames_searches_and_joblib(tmp_path):
    X, y = data()
    index = np.arange(len(y))[::-1]
    X = pd.DataFrame(X, index, list("abcdefgh"))
    y = pd.Series(np.array(["b", "c", "a"])[y], index, dtype="category")
    pipeline = make_pipeline(StandardScaler(), quick(LinearSVC(), cv=2))
    grid = {"calibratedclassifier__estimator__C": [1e-6, 1]}
    search = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2).fit(X, y)
    assert search.best_params_ == {"calibratedclassifier__estimator__C": 1}
    assert cross_val_score(pipeline, X, y, cv=2).min() > 0.5

    model = CalibratedClassifier(LinearSVC(), keep_predictions=False).fit(X, y)
    assert model.feature_names_in_.tolist() == list("abcdefgh")
    joblib.dump(model, tmp_path / "model")
    with joblib.parallel_config("threading"):
        parallel = clone(model).set_params(n_jobs=2).fit(X, y)
    for other in (joblib.load(tmp_path / "model"), parallel):
        assert (other.predict_proba(X) == model.predict_proba(X)).all()


def test_a_search_routes_groups_to_the_calibrator():
    X, y = data()
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(
            CalibratedClassifier(GaussianNB(), cv=2), {"method": ["temperature"]}, cv=GroupKFold(2)
        )
        search.fit(X, y, groups=np.arange(300) % 60)
    assert search.best_estimator_.calibrator_.report.examples == 60


def test_a_search_that_keeps_its_groups_is_refused_by_a_splitter_that_needs_them():
    X, y = data()
    model = CalibratedClassifier(GaussianNB(), cv=GroupKFold(2))
    search = GridSearchCV(model, {"method": ["temperature"]}, cv=GroupKFold(2))
    with pytest.raises(ValueError, match="enable_metadata_routing=True"):
        search.fit(X, y, groups=np.arange(300) % 60)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("in_pipeline", [False, True])
def test_groups_reach_a_search_inside(routing, in_pipeline):
    X, y = data(rows=60)
    X, y, groups = np.tile(X, (3, 1)), np.tile(y, 3), np.arange(180) % 60
    search = GridSearchCV(KNeighborsClassifier(), {"n_neighbors": [1]}, cv=GroupKFold(2))
    with sklearn.config_context(enable_metadata_routing=routing):
        model = quick(make_pipeline(search) if in_pipeline else search).fit(X, y, groups=groups)
    inner = model.estimator_[-1] if in_pipeline else model.estimator_
    assert inner.best_score_ < 0.9  # a copy in another fold would make it 1


@pytest.mark.parametrize("proportions", [[0.3, 0.3], [0.9, 0.05], [0.25] * 3])
def test_scores_of_pairs_are_refused_however_they_are_wrapped(proportions):
    sizes = {"n_informative": 5, "n_classes": len(proportions) + 1, "weights": proportions}
    X, y = make_classification(300, 8, **sizes, random_state=0)
    pairs = SVC(decision_function_shape="ovo")
    search = GridSearchCV(SVC(), {"decision_function_shape": ["ovo"]}, cv=2)
    frozen = FrozenEstimator(clone(pairs).fit(X, y))
    for estimator in (make_pipeline(frozen), make_pipeline(search), BaggingClassifier(pairs, 2)):
        with pytest.raises(ValueError, match="decision_function_shape='ovr'"):
            quick(estimator).fit(X, y)
    assert (quick(SVC()).fit(X, y).predict(X) == SVC().fit(X, y).predict(X)).all()


def test_an_svc_keeps_its_predictions_where_votes_tie():
    X, y = data(6, 2000)
    model = CalibratedClassifier(SVC()).fit(X[:300], y[:300])
    predicted = model.estimator_.predict(X)
    assert (model.estimator_.decision_function(X).argmax(1) != predicted).sum() > 10
    assert (model.predict(X) == predicted).all()
    assert (model.predict_proba(X).argmax(1) == predicted).all()


def test_a_threshold_far_from_the_scores_own_is_no_fault():
    X, y = data(2)
    fixed = quick(FixedThresholdClassifier(LogisticRegression(), threshold=0.99)).fit(X, y)
    expected = quick(LogisticRegression()).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(fixed.predict_proba(X), expected)


def test_prefit_and_missing_groups_name_the_way_out():
    X, y = data()
    with pytest.raises(ValueError, match="FrozenEstimator"):
        quick(GaussianNB().fit(X, y), cv="prefit").fit(X, y)
    for missing in (None, np.nan, pd.NA):
        groups = [missing if i == 7 else f"person {i % 50}" for i in range(300)]
        with pytest.raises(ValueError, match="row 7 is missing"):
            quick(GaussianNB()).fit(X, y, groups=groups)
