"""The quality of the embeddings that the pretext methods learn."""

import numpy as np
import pandas as pd
import pytest
from helpers import build_model, make_mlp_config, pretrain_model
from pytorch_tabular.config import OptimizerConfig
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from pt_core_plugin import COREConfig, VIMEConfig


@pytest.mark.parametrize(("alpha", "min_correlation", "max_correlation"), [(30, 0.95, 1), (0, 0, 0.3)])
def test_core_recovers_the_shared_signal_and_a_plain_autoencoder_does_not(alpha, min_correlation, max_correlation):
    random = np.random.default_rng(0)
    signal = random.normal(size=2000)
    correlated_columns = np.outer(signal, random.uniform(-1, 1, 20)) + random.normal(0, 0.1, (2000, 20))
    frame = pd.DataFrame(np.hstack([correlated_columns, random.normal(0, 10, (2000, 8))])).add_prefix("x")
    linear_encoder = make_mlp_config(
        "1", activation="Identity", initialization="xavier", batch_norm_continuous_input=False
    )
    config = COREConfig(linear_encoder, alpha=alpha, knockoffs="gaussian", columns_per_row=None, learning_rate=0.01)
    data = {"continuous_cols": list(frame), "categorical_cols": [], "normalize_continuous_features": False}
    optimizer_config = OptimizerConfig(lr_scheduler="CosineAnnealingLR", lr_scheduler_params={"T_max": 40})
    model = build_model(config, data, optimizer_config, max_epochs=40, batch_size=100)
    model.pretrain(frame)
    embedding = model.embed(frame)["code_0"]
    assert min_correlation <= abs(np.corrcoef(embedding, signal)[0, 1]) <= max_correlation


def test_pretraining_reduces_the_linear_probe_error_on_digits():
    X, y = load_digits(return_X_y=True, as_frame=True)
    data = {"continuous_cols": list(X), "categorical_cols": []}

    def compute_probe_error(learning_rate):
        embeddings = pretrain_model(
            VIMEConfig(learning_rate=learning_rate), X, data, max_epochs=25, batch_size=64
        ).embed(X)
        embeddings = (embeddings - embeddings.mean()) / embeddings.stack().std()
        probes = [LogisticRegression(max_iter=500).fit(embeddings[k::36], y[k::36]) for k in range(5)]
        return 1 - np.mean([probe.score(embeddings, y) for probe in probes])

    assert compute_probe_error(2e-3) < 0.85 * compute_probe_error(1e-9)
