"""The baselines. Each is tuned and fitted with the first `label_count` labels, and returns its test metrics."""

import tempfile

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import BaseEstimator, clone
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer
from sklearn.semi_supervised import SelfTrainingClassifier
from skrub import tabular_pipeline

from examples.benchmarks.splits import Split

_SELF_TRAINING_ROWS = 5000
_AUTOGLUON_SECONDS = 45


def _make_grid_search(model: BaseEstimator, grid: dict[str, list[float]], data: Split, seed: int) -> GridSearchCV:
    classification_settings = "roc_auc" if data.y.nunique() == 2 else "accuracy"
    scoring = "neg_root_mean_squared_error" if data.is_regression else classification_settings
    return GridSearchCV(model, grid, scoring=scoring, cv=KFold(3, shuffle=True, random_state=seed))


def make_numeric_transformer(X: pd.DataFrame, *steps: BaseEstimator) -> ColumnTransformer:
    """Applies `steps` and median imputation to the numeric columns, and one-hot encodes the others."""
    numeric_pipeline = make_pipeline(*steps, SimpleImputer(strategy="median", add_indicator=True))
    category_encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    return make_column_transformer((numeric_pipeline, list(X.select_dtypes("number"))), remainder=category_encoder)


def fit_tuned_lightgbm(data: Split, label_count: int, seed: int) -> GridSearchCV:
    trees = (LGBMRegressor if data.is_regression else LGBMClassifier)(
        learning_rate=0.05,
        min_child_samples=10,
        colsample_bytree=0.1 if data.X.shape[1] > 500 else 0.5,
        subsample=0.8,
        subsample_freq=1,
        reg_lambda=1,
        random_state=seed,
        n_jobs=1,
        verbose=-1,
    )
    # With few labels, one-hot encoding is more accurate than LightGBM's categorical splits.
    one_hot_encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    category_encoder = make_column_transformer(
        (one_hot_encoder, list(data.X.select_dtypes("category"))), remainder="passthrough"
    )
    grid = {"trees__num_leaves": [4, 16], "trees__n_estimators": [80, 300]}
    search = _make_grid_search(Pipeline([("categories", category_encoder), ("trees", trees)]), grid, data, seed)
    return search.fit(data.X.iloc[:label_count], data.y.iloc[:label_count])


def evaluate_lightgbm(data: Split, label_count: int, seed: int) -> dict[str, float]:
    return data.score_estimator(fit_tuned_lightgbm(data, label_count, seed))


def evaluate_extra_trees(data: Split, label_count: int, seed: int) -> dict[str, float]:
    trees = (ExtraTreesRegressor if data.is_regression else ExtraTreesClassifier)(300, random_state=seed)
    return data.score_estimator(
        make_pipeline(make_numeric_transformer(data.X), trees).fit(data.X.iloc[:label_count], data.y.iloc[:label_count])
    )


def evaluate_linear(data: Split, label_count: int, seed: int) -> dict[str, float]:
    model, penalty = (Ridge(), "alpha") if data.is_regression else (LogisticRegression(max_iter=300), "C")
    search = _make_grid_search(model, {penalty: [0.1, 1, 10, 100]}, data, seed)
    pipeline = make_pipeline(make_numeric_transformer(data.X, QuantileTransformer(n_quantiles=100)), search)
    return data.score_estimator(pipeline.fit(data.X.iloc[:label_count], data.y.iloc[:label_count]))


def evaluate_self_training(data: Split, label_count: int, seed: int) -> dict[str, float]:
    """Three self-training iterations of the tuned LightGBM. scikit-learn has no regression variant, so none there."""
    search = fit_tuned_lightgbm(data, label_count, seed)
    if data.is_regression:
        return data.score_estimator(search)
    rows = slice(label_count + _SELF_TRAINING_ROWS)
    indices, classes = pd.factorize(data.mask_labels(label_count).iloc[rows], sort=True)
    model = make_pipeline(
        make_numeric_transformer(data.X), SelfTrainingClassifier(clone(search.best_estimator_["trees"]), max_iter=3)
    )
    return data.score_predictions(model.fit(data.X.iloc[rows], indices).predict_proba(data.X_test), classes)


def evaluate_skrub(data: Split, label_count: int, seed: int) -> dict[str, float]:
    """skrub's default pipeline, which encodes text and dates for gradient-boosted trees."""
    pipeline = tabular_pipeline("regressor" if data.is_regression else "classifier")
    pipeline.set_params(**{name: seed for name in pipeline.get_params() if name.endswith("random_state")})
    return data.score_estimator(pipeline.fit(data.X.iloc[:label_count], data.y.iloc[:label_count]))


def evaluate_autogluon(data: Split, label_count: int, seed: int) -> dict[str, float]:
    """`best_quality` without stacking. It needs the `autogluon` extra."""
    from autogluon.tabular import TabularPredictor

    classification_settings = ("binary", "roc_auc") if data.y.nunique() == 2 else ("multiclass", "accuracy")
    task, metric = ("regression", "root_mean_squared_error") if data.is_regression else classification_settings
    with tempfile.TemporaryDirectory() as model_directory:
        model = TabularPredictor("target", task, metric, model_directory, verbosity=0).fit(
            data.X.assign(target=data.y).iloc[:label_count],
            presets="best_quality",
            time_limit=_AUTOGLUON_SECONDS,
            num_cpus=1,
            dynamic_stacking=False,
            num_stack_levels=0,
            excluded_model_types=["XGB", "FASTAI"],
            ag_args_ensemble={"fold_fitting_strategy": "sequential_local"},
        )
        if data.is_regression:
            return data.score_predictions(np.asarray(model.predict(data.X_test)))
        return data.score_predictions(model.predict_proba(data.X_test).to_numpy(), model.class_labels)
