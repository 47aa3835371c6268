import copy
import json
import pickle
import resource
import shutil
import threading
from pathlib import Path
from unittest.mock import MagicMock

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_frame, make_mlp_config
from pytorch_tabular.models import GANDALFConfig
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.utils.validation import check_is_fitted

from pt_core_plugin import (
    KnockoffConfig,
    Knockoffs,
    SelfSupervisedEncoder,
    SemiSupervisedClassifier,
    SemiSupervisedRegressor,
    VIMEConfig,
    load_estimator,
)
from pt_core_plugin.data.targets import Task
from pt_core_plugin.preprocessing.base import ColumnType
from pt_core_plugin.serialization.codec import encode
from pt_core_plugin.serialization.converters import BASE_CLASS_CONVERTERS, EXACT_TYPE_CONVERTERS
from pt_core_plugin.state import STORED_TYPES

FRAME = make_frame().assign(day=pd.date_range("2024-01-01", periods=160, tz="Europe/Paris"))
X = FRAME.drop(columns=["y", "tier", "price"])
LABELS = FRAME[["y", "price"]].where(FRAME.index.to_series() < 56)
SETTINGS = {"pretraining": VIMEConfig(make_mlp_config()), "effort": 0.1, "random_state": 0, "progress": False}
ESTIMATOR_NAMES = ["classifier", "regressor", "encoder", "knockoffs"]


class LockingKnockoffs(Knockoffs):
    """A user's subclass with its own parameter, a reference to itself, and an attribute that cannot be pickled."""

    def __init__(self, sampler="gaussian", random_state=0, note="default"):
        super().__init__(sampler, random_state)
        self.note, self.lock, self.callback = note, threading.Lock(), self.sample

    def __getstate__(self):
        return {name: value for name, value in super().__getstate__().items() if name != "lock"}

    def __setstate__(self, state):
        super().__setstate__(state | {"lock": threading.Lock()})


class DirectoryCreator:
    """Unpickling an instance creates the directory `unpickled`."""

    def __reduce__(self):
        return Path.mkdir, (Path("unpickled"),)


@pytest.fixture(scope="module")
def estimators():
    return {
        "classifier": SemiSupervisedClassifier(**SETTINGS, folds=2).fit(X, LABELS["y"]),
        "regressor": SemiSupervisedRegressor(**SETTINGS, folds=2).fit(X, LABELS["price"]),
        "encoder": SelfSupervisedEncoder(**SETTINGS).set_output(transform="pandas").fit(X),
        "knockoffs": Knockoffs("gaussian", np.random.RandomState(0)).fit(X),
    }


def copy_through_file(estimator, trusted=False):
    estimator.save_model("models/estimator.pt")
    return load_estimator("models/estimator.pt", trusted=trusted)


def copy_through_pickle(estimator):
    return pickle.loads(pickle.dumps(estimator))


def copy_through_joblib(estimator):
    joblib.dump(estimator, "estimator.joblib", compress=1)
    return load_estimator("estimator.joblib", trusted=True)


def compute_results(estimator):
    """Returns the result of every inference method, and every public fitted attribute that is a table."""
    methods = ["predict", "predict_proba", "predict_interval", "transform", "sample"]
    results = {name: getattr(estimator, name)(X) for name in methods if hasattr(estimator, name)}
    attributes = ["summary_", "column_types_", "oof_predictions_", "classes_", "class_prior_", "feature_names_in_"]
    results |= {name: getattr(estimator, name) for name in attributes if hasattr(estimator, name)}
    if hasattr(estimator, "rows_to_label"):
        results["rows_to_label"] = estimator.rows_to_label(X, 5)
    return results


def assert_same_results(actual, expected):
    actual_results, expected_results = compute_results(actual), compute_results(expected)
    assert actual_results.keys() == expected_results.keys()
    for name, result in expected_results.items():
        assert type(actual_results[name]) is type(result)
        pd.testing.assert_frame_equal(pd.DataFrame(actual_results[name]), pd.DataFrame(result), check_exact=True)


@pytest.mark.parametrize("make_copy", [copy_through_file, copy_through_pickle, copy_through_joblib, copy.deepcopy])
@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_copy_gives_identical_results(estimators, name, make_copy):
    loaded = make_copy(estimators[name])
    assert type(loaded) is type(estimators[name])
    assert_same_results(loaded, estimators[name])


@pytest.mark.parametrize("name", ["classifier", "regressor"])
def test_loaded_predictor_distills_the_same_model(estimators, name):
    loaded = copy_through_file(estimators[name])
    pd.testing.assert_frame_equal(loaded.distill(X).predict(X), estimators[name].distill(X).predict(X))


def test_loaded_encoder_can_serve_as_pretraining(estimators):
    model = copy_through_file(estimators["encoder"]).model_
    regressor = SemiSupervisedRegressor(**SETTINGS | {"pretraining": model}, folds=2).fit(X, LABELS["price"])
    loaded = copy_through_file(regressor)
    assert_same_results(loaded, regressor)
    pd.testing.assert_frame_equal(loaded.pretraining.embed(X), estimators["encoder"].model_.embed(X))


@pytest.mark.parametrize("make_copy", [copy_through_file, copy_through_pickle, copy.deepcopy, clone])
def test_unfitted_estimator_keeps_its_parameters(make_copy):
    pretraining = VIMEConfig(GANDALFConfig(task="backbone"))
    estimator = SemiSupervisedClassifier(pretraining=pretraining, knockoffs=KnockoffConfig(), class_weight={1: 2.0})
    loaded = make_copy(estimator)
    assert vars(loaded) == vars(estimator)
    with pytest.raises(NotFittedError):
        check_is_fitted(loaded)


@pytest.mark.parametrize(
    "make_copy", [lambda estimator: copy_through_file(estimator, trusted=True), copy_through_pickle, copy.deepcopy]
)
def test_subclass_keeps_its_type_and_attributes(make_copy):
    knockoffs = LockingKnockoffs(note="mine").fit(X)
    loaded = make_copy(knockoffs)
    assert type(loaded) is LockingKnockoffs
    assert loaded.note == "mine" and not loaded.lock.locked()
    assert_same_results(loaded, knockoffs)


def test_deep_copy_accepts_a_lambda_in_a_parameter():
    estimator = SemiSupervisedRegressor(extra_estimators={"ridge": Ridge(solver=lambda: "auto")})
    assert copy.deepcopy(estimator).extra_estimators["ridge"].solver() == "auto"


def test_extra_estimator_requires_trust():
    regressor = SemiSupervisedRegressor(**SETTINGS, folds=2, extra_estimators={"ridge": Ridge()}).fit(
        X, LABELS["price"]
    )
    with pytest.raises(ValueError, match=r"Ridge.*trusted=True"):
        copy_through_file(regressor)
    assert_same_results(copy_through_file(regressor, trusted=True), regressor)


@pytest.mark.parametrize(
    "write",
    [
        lambda value: Knockoffs(random_state=value).save_model("file"),
        lambda value: torch.save({"format_version": 3, "estimator": ("object", value)}, "file"),
        lambda value: Path("file").write_bytes(pickle.dumps(value)),
    ],
    ids=["parameter", "torch_archive", "pickle"],
)
def test_nothing_is_unpickled_without_trust(write):
    write(DirectoryCreator())
    with pytest.raises(ValueError):
        load_estimator("file")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("is_backbone", [False, True])
def test_config_cannot_name_an_arbitrary_callable(pretrained_model, is_backbone):
    SemiSupervisedRegressor(pretraining=pretrained_model).save_model("file")
    contents = torch.load("file")
    config = contents["estimator"][1]["parameters"]["pretraining"][1]["model"]["config"]
    settings = config["encoder_config"] if is_backbone else config
    settings |= {"_module_src": "tabular_model.os", "_model_name": "getcwd"}
    torch.save(contents, "file")
    with pytest.raises(ValueError, match=r"tabular_model\.os"):
        load_estimator("file")


@pytest.mark.parametrize("trusted", [False, True])
def test_invalid_file_raises_a_clear_error(estimators, pretrained_model, trusted):
    estimators["knockoffs"].save_model("complete")
    contents = Path("complete").read_bytes()
    pretrained_model.save_model("directory")
    shutil.copy("directory/pt_core_plugin.pt", "tabular_model")
    torch.save(torch.load("complete") | {"format_version": 4}, "newer")
    torch.save(torch.ones(1), "tensor")
    X.to_csv("table")
    Path("empty").touch()
    Path("truncated").write_bytes(contents[: len(contents) // 2])
    Path("truncated_pickle").write_bytes(pickle.dumps(estimators["knockoffs"])[:5000])
    messages = {"directory": "load_model", "tabular_model": "load_model", "newer": "format 4.*Upgrade"}
    messages |= {"tensor": "no estimator", "truncated": "truncated"}
    messages |= dict.fromkeys(["table", "empty", "truncated_pickle"], "damaged" if trusted else "not written by")
    for path, message in messages.items():
        with pytest.raises(ValueError, match=message):
            load_estimator(path, trusted=trusted)


def test_failed_save_keeps_the_previous_file(estimators):
    Knockoffs("ddlk").save_model("file")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            estimators["regressor"].save_model("file")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_estimator("file").sampler == "ddlk"
    assert [path.name for path in Path().iterdir()] == ["file"]


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_pickle_names_no_internal_module(estimators, name):
    contents = pickle.dumps(estimators[name])
    assert b"restore_pickle" in contents and b"pt_core_plugin." not in contents


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_fitted_attributes_are_declared(estimators, name):
    _, state = encode(estimators[name])
    assert state["fitted"] is not None
    assert state["attributes"].keys() <= {"feature_names_in_", "_sklearn_output_config"}  # scikit-learn sets these.


def test_type_names_and_keys_are_those_of_the_format(finetuned_model):
    """A difference changes the file format. After a release, it needs a new format version and a migration."""
    converters = [*EXACT_TYPE_CONVERTERS.values(), *BASE_CLASS_CONVERTERS.values()]
    model_state, estimator_state = encode(finetuned_model)[1], encode(Knockoffs())[1]
    keys = {
        "converters": {converter.name for converter in converters},
        "estimator": estimator_state,
        "tabular_model": model_state,
        "tabular_model.model": model_state["model"],
        "tabular_model.model.training_data": model_state["model"]["training_data"],
    }
    keys |= {enum.__name__: enum.__members__ for enum in (ColumnType, Task)}
    for cls, stored_type in STORED_TYPES.items():
        if cls.__module__.startswith("pt_core_plugin"):
            keys[stored_type.name] = stored_type.get_state(MagicMock())
            if hasattr(cls, "get_arguments"):
                keys[f"{stored_type.name}.arguments"] = cls.get_arguments(MagicMock())
    actual = {name: " ".join(sorted(names)) for name, names in keys.items()}
    Path("format.json").write_text(json.dumps(actual, indent=2, sort_keys=True) + "\n")
    expected = json.loads(Path(__file__).with_name("format.json").read_text())
    assert actual == expected, f"The current format is in {Path('format.json').absolute()}."
