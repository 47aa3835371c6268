"""The plugin's data module supports the public interface of pytorch-tabular's."""

import numpy as np
import pandas as pd
from helpers import CATEGORICAL, CONTINUOUS, build_model, make_configs, make_frame, make_mlp_config
from pytorch_tabular import TabularDatamodule, TabularModel
from pytorch_tabular.models import CategoryEmbeddingModelConfig

from pt_core_plugin import SemiSupervisedConfig

FRAME = make_frame().assign(day=pd.date_range("2024-01-01", periods=160, freq="9D")).set_axis(np.arange(160) % 7)
DATA_SETTINGS = {"date_columns": [("day", "ME", "ISO8601")], "continuous_feature_transform": "yeo-johnson"}


def build_classifier():
    return build_model(
        SemiSupervisedConfig("classification", encoder_config=make_mlp_config(), consistency=None), DATA_SETTINGS
    )


def test_preprocess_data_matches_the_batches():
    datamodule = build_classifier().prepare_dataloader(FRAME)
    encoded, date_features = datamodule.preprocess_data(FRAME)
    rows = datamodule.prepare_inference_dataloader(FRAME).dataset.rows
    np.testing.assert_array_equal(encoded[CONTINUOUS + CATEGORICAL + date_features], rows.values)
    np.testing.assert_allclose(datamodule.scaler.transform(FRAME[CONTINUOUS]), rows.continuous, atol=1e-6)
    assert (
        encoded.index.equals(FRAME.index)
        and "day_Month" in date_features
        and datamodule.continuous_transform.lambdas_.size == 3
    )
    assert (datamodule.label_encoder[0].inverse_transform(encoded["y"]) == FRAME["y"]).all()
    assert (datamodule.categorical_encoder.transform(make_frame())["colour"].to_numpy() == encoded["colour"]).all()
    train, validation = datamodule.split_train_val(FRAME)
    assert train.equals(datamodule.train_dataset.data) and validation.equals(datamodule.validation_dataset.data)


def test_copy_keeps_the_preprocessing_and_replaces_the_rows():
    datamodule = build_classifier().prepare_dataloader(FRAME)
    clone = datamodule.copy(FRAME.head(50), config_override={"task": "regression", "target": ["price"]})
    assert len(clone.train_dataset) == 40 and clone.update_config(clone.config).output_dim == 1
    assert clone.preprocess_data(FRAME)[0][CONTINUOUS].equals(datamodule.preprocess_data(FRAME)[0][CONTINUOUS])
    assert datamodule.config.task == "classification"
    deferred = datamodule.copy(FRAME, FRAME.head(9), call_setup=False)
    deferred.prepare_data()
    deferred.setup("fit")
    assert len(deferred.validation_dataset) == 9


def test_a_saved_data_module_trains_the_same_model():
    first, second = build_classifier(), build_classifier()
    first.fit(FRAME)
    first.datamodule.save_dataloader("data.sav")
    second.fit(None, datamodule=TabularDatamodule.load_datamodule("data.sav"))
    assert second.predict(FRAME).equals(first.predict(FRAME))
    assert first.datamodule.inference_only_copy().table is None


def test_cross_validate_forwards_arguments_for_pytorch_tabular_models():
    model = TabularModel(**make_configs(CategoryEmbeddingModelConfig("classification")))
    scores, _ = model.cross_validate(2, make_frame().dropna(), optimizer_params={"eps": 1.0}, cache_data="memory")
    assert len(scores) == 2 and model.model.custom_optimizer_params == {"eps": 1.0}
