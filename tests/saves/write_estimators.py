"""Writes small saved estimators and their outputs. Run it with a release installed.

Usage: `python write_estimators.py format-N`. The directory must already hold the `table.csv` of `write.py`.
"""

import copy
import inspect
import pickle
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

from pt_core_plugin import (
    Knockoffs,
    SelfSupervisedEncoder,
    SemiSupervisedClassifier,
    SemiSupervisedRegressor,
    VIMEConfig,
)

TARGETS = ["y", "price"]
LABEL_COUNT = 56
SMALL_ENCODER = {"layers": "16", "batch_norm_continuous_input": False}
PRETRAINING = VIMEConfig(SMALL_ENCODER, quantile_scores=True, numeric_bins=4, column_scale=True)
COMMON_SETTINGS = {"effort": 0.5, "random_state": 0, "progress": False}


def fit_estimators(frame):
    """Returns the fitted estimators by file name. The suffix selects pickle, joblib or `save_model`."""
    X = frame.drop(columns=TARGETS)
    labels = frame[TARGETS].where(frame.index.to_series() < LABEL_COUNT)
    settings = COMMON_SETTINGS | {"folds": 2, "pretraining": PRETRAINING}
    estimators = {
        "classifier.pickle": SemiSupervisedClassifier(**settings).fit(X, labels["y"]),
        "regressor.joblib": SemiSupervisedRegressor(**settings).fit(X, labels["price"]),
        "encoder.pickle": SelfSupervisedEncoder(PRETRAINING, **COMMON_SETTINGS).fit(X),
        "knockoffs-gaussian.joblib": Knockoffs("gaussian", random_state=0).fit(X),
        "knockoffs-ddlk.pickle": Knockoffs("ddlk", random_state=0).fit(X),
    }
    if "extra_estimators" in inspect.signature(SemiSupervisedRegressor).parameters:
        settings["pretraining"] = estimators["encoder.pickle"].model_
        regressor = SemiSupervisedRegressor(**settings, extra_estimators={"ridge": Ridge()})
        estimators["regressor-with-user-objects.pickle"] = regressor.fit(X, labels["price"])
        classifier = SemiSupervisedClassifier(**settings, class_prior={"no": 0.7, "yes": 0.3})
        estimators["classifier-with-prior.joblib"] = classifier.fit(X, labels["y"])
    if hasattr(Knockoffs, "save_model"):  # From format 3, each estimator is also saved with `save_model`.
        estimators |= {f"{Path(name).stem}-file.pt": copy.deepcopy(each) for name, each in estimators.items()}
    return estimators


def compute_outputs(estimator, X):
    if isinstance(estimator, Knockoffs):
        return estimator.sample(X)
    methods = ["predict_proba"] if hasattr(estimator, "predict_proba") else ["predict", "predict_interval", "transform"]
    outputs = [getattr(estimator, method)(X) for method in methods if hasattr(estimator, method)]
    return pd.DataFrame(np.column_stack(outputs)).add_prefix("output_")


def main(directory):
    frame = pd.read_csv(directory / "table.csv")
    output_directory = directory / "estimators"
    output_directory.mkdir(exist_ok=True)
    for name, estimator in fit_estimators(frame).items():
        path = output_directory / name
        if path.suffix == ".joblib":
            joblib.dump(estimator, path, compress=3)
        elif path.suffix == ".pt":
            estimator.save_model(path)
        else:
            path.write_bytes(pickle.dumps(estimator))
        compute_outputs(estimator, frame.drop(columns=TARGETS)).to_csv(path.with_suffix(".csv"), index=False)
        if hasattr(estimator, "summary_"):
            estimator.summary_.to_csv(path.with_suffix(".summary.csv"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
