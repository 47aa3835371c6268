"""Synthetic numeric frames, and short fits of the estimators and of `TabularModel` on them."""

import numpy as np
import pandas as pd
from helpers import build_model

from pt_core_plugin import SemiSupervisedClassifier, SemiSupervisedRegressor, VIMEConfig

SETTINGS = {"effort": 0.03, "folds": 3, "random_state": 0}


def make_gaussian_frame(row_count, column_count=4, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, column_count))).add_prefix("x")


def keep_first_labels(y, label_count):
    return pd.Series(y).where(np.arange(len(y)) < label_count)


def fit_classifier(X, y, **arguments):
    return SemiSupervisedClassifier(**SETTINGS).fit(X, y, **arguments)


def fit_regressor(X, y, **arguments):
    return SemiSupervisedRegressor(**SETTINGS).fit(X, y, **arguments)


def pretrain_default_encoder(X):
    model = build_model(VIMEConfig(), {"continuous_cols": list(X), "categorical_cols": []}, batch_size=256)
    model.pretrain(X)
    return model


def finetune_default_encoder(X, task, train, **settings):
    model = pretrain_default_encoder(X).create_finetune_model(task, train=train, **settings)
    model.finetune()
    return model
