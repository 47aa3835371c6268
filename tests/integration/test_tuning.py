"""`tune_pretraining`'s controls and paired differences."""

import numpy as np
import pytest
from helpers import make_configs, make_frame, make_mlp_config
from sklearn.model_selection import KFold

from pt_core_plugin import COREConfig, KnockoffConfig, SemiSupervisedConfig, VIMEConfig, tune_pretraining

TRAIN = make_frame(60, 1)


def run_search(model_config, **arguments):
    defaults = {"unlabeled": make_frame(), "train": TRAIN, "finetune": {"task": "classification"}, "cv": 2}
    return tune_pretraining(**make_configs(model_config, max_epochs=1), **defaults | arguments)


def test_each_config_and_finetune_setting_is_compared_with_its_control():
    configs = [COREConfig(encoder_config=make_mlp_config()), VIMEConfig(encoder_config=make_mlp_config())]
    result = run_search(configs, search_space={"finetune__augmentation": [None, KnockoffConfig("gaussian")]})
    trials = result.trials_df
    assert trials["model_config"].tolist() == ["0: COREConfig"] * 2 + ["1: VIMEConfig"] * 2
    assert trials["score"].nunique() == 4 and (trials["difference_se"] > 0).all()
    plain_control, augmented_control = trials["control_score"][:2]
    assert plain_control != augmented_control
    assert trials["control_score"][2:].tolist() == [plain_control, augmented_control]
    np.testing.assert_allclose(trials["difference"], trials["score"] - trials["control_score"])
    np.testing.assert_allclose(trials["finetune_difference"], trials["score"] - trials["score"][[0, 0, 2, 2]].values)
    assert result.best_score == trials["score"].min() and result.best_model.config.task == "ssl"
    assert result.best_params["model_config"] is configs[trials["score"].idxmin() // 2]


def test_control_differs_from_its_trial_only_in_pretraining():
    configs = [VIMEConfig(make_mlp_config(layers), learning_rate=1e-12) for layers in ("8", "4")]
    for config in configs:
        config.encoder_config.batch_norm_continuous_input = False  # Its statistics change at any learning rate.
    finetune = {"task": "classification", "learning_rate": 0.01}
    trials = run_search(configs, finetune=finetune, cv=KFold(2, shuffle=True)).trials_df
    assert trials["control_score"].nunique() == 2
    np.testing.assert_allclose(trials[["difference", "difference_se"]], 0, atol=1e-5)


def test_standard_error_is_corrected_for_overlapping_training_sets():
    scores = iter([1.0, 2.0, 3.0, 2.0, 4.0, 9.0])  # the control's folds, and then the trial's
    splits = KFold(3).split(TRAIN)
    result = run_search(VIMEConfig(make_mlp_config()), cv=splits, metric=lambda *_: next(scores))
    expected_error = np.sqrt(np.var([1, 2, 6], ddof=1) * (1 / 3 + 20 / 40))
    expected = {"score": 5, "control_score": 2, "difference": 3, "difference_se": expected_error}
    assert result.trials_df.iloc[0].to_dict() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model_config", "search_space", "message"),
    [
        ([], {}, "empty list"),
        ([VIMEConfig(), SemiSupervisedConfig("classification")], {}, "self-supervised config"),
        ([VIMEConfig(), COREConfig()], {"model_config__alpah": [1]}, "alpah"),
        (VIMEConfig(), {"finetune__augmentaton": ["gaussian"]}, "augmentaton"),
    ],
)
def test_invalid_settings_raise_before_pretraining(model_config, search_space, message, monkeypatch):
    monkeypatch.setattr("pt_core_plugin.integration.tabular_model.PluginTabularModel.pretrain", None)
    with pytest.raises((TypeError, ValueError), match=message):
        run_search(model_config, search_space=search_space)
