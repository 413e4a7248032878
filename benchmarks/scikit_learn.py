"""`CalibratedClassifier` beside `CalibratedClassifierCV`, on the same folds and the same models."""

import functools
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from sklearn import datasets
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import brier_score_loss, log_loss
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from benchmarks import tables
from benchmarks.measure import Record
from order_calib.integrations.sklearn import CalibratedClassifier

CPU_ONLY = True
SPLITS, MOST_TRAINING_ROWS = 3, 2000
_generated = functools.partial(
    datasets.make_classification, 12000, 20, n_informative=8, n_redundant=6, random_state=0
)
DATA = {
    "breast cancer": functools.partial(datasets.load_breast_cancer, return_X_y=True),
    "wine": functools.partial(datasets.load_wine, return_X_y=True),
    "digits": functools.partial(datasets.load_digits, return_X_y=True),
    "generated": _generated,
    "generated, 9 to 1": functools.partial(_generated, weights=[0.9]),
    "generated, 5 classes": functools.partial(_generated, n_classes=5),
}
MODELS = {
    "forest": RandomForestClassifier,
    "boosting": HistGradientBoostingClassifier,
    "naive Bayes": GaussianNB,
    "linear SVM": LinearSVC,
}
CONTENDERS = {
    **{
        method: functools.partial(CalibratedClassifierCV, method=method, ensemble=False)
        for method in ("sigmoid", "isotonic", "temperature")
    },
    "ours": CalibratedClassifier,
    "ours, free": functools.partial(CalibratedClassifier, keep_predictions=False),
}
METRICS = {"nll": log_loss, "brier": functools.partial(brier_score_loss, scale_by_half=False)}


def trained_once(kind: type, seed: int) -> Any:
    """A classifier that remembers its fits, since every contender asks for the same six."""
    fits: dict[str, Any] = {}

    class Remembering(kind):
        def fit(self, X: np.ndarray, y: np.ndarray) -> Any:
            if (key := joblib.hash((X, y))) not in fits:
                fits[key] = kind(**self.get_params()).fit(X, y)
            vars(self).update(vars(fits[key]))
            return self

    return (
        Remembering(random_state=seed) if "random_state" in kind().get_params() else Remembering()
    )


def scores_on(X: np.ndarray, y: np.ndarray, kind: type, seed: int) -> dict[str, list[float]]:
    rows = min(len(y) // 2, MOST_TRAINING_ROWS)
    X, test_X, y, test_y = train_test_split(X, y, train_size=rows, stratify=y, random_state=seed)
    scaler, model, found = StandardScaler().fit(X), trained_once(kind, seed), {}
    for name, contender in CONTENDERS.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fitted = contender(model).fit(scaler.transform(X), y)
        probabilities = fitted.predict_proba(scaler.transform(test_X))
        found[name] = [metric(test_y, probabilities) for metric in METRICS.values()]
    return found


def scikit_learn(device: torch.device, logits: Path) -> Iterator[Record]:
    for data, load in DATA.items():
        X, y = load()
        for model, kind in MODELS.items():
            splits = [scores_on(X, y, kind, seed) for seed in range(SPLITS)]
            means = {
                metric: {
                    name: round(statistics.fmean(split[name][i] for split in splits), 5)
                    for name in CONTENDERS
                }
                for i, metric in enumerate(METRICS)
            }
            yield {"data": data, "classes": len(set(y)), "model": model, **means}


def scikit_learn_table(records: list[Record]) -> str:
    def cells(chosen: list[Record]) -> list[str]:
        columns = []
        for metric in METRICS:
            means = [statistics.geometric_mean(r[metric][n] for r in chosen) for n in CONTENDERS]
            columns.append([f"**{v:.3f}**" if v == min(means) else f"{v:.3f}" for v in means])
        return ["/".join(pair) for pair in zip(*columns, strict=True)]

    kinds: dict[str, list[Record]] = {}
    for r in sorted(records, key=lambda r: r["classes"] > 2):
        kinds.setdefault(
            f"{r['model']}, {'multiclass' if r['classes'] > 2 else 'binary'}", []
        ).append(r)
    rows = [[name, *cells(chosen)] for name, chosen in (kinds | {"All": records}).items()]
    return tables.markdown(["Model", *CONTENDERS], rows)
