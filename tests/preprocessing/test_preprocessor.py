"""The column encoder interface, the stored state, and label masks."""

import pickle
import zoneinfo

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import make_frame
from sklearn.preprocessing import PowerTransformer, QuantileTransformer

from pt_core_plugin import Knockoffs
from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.preprocessing.labels import find_labeled_rows
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.preprocessing.scaling import Scaling
from pt_core_plugin.preprocessing.validation import make_label_mask
from pt_core_plugin.serialization.codec import decode, encode
from pt_core_plugin.serialization.estimator_files import load_estimator


@pytest.mark.parametrize("transformer", [None, PowerTransformer(standardize=False), QuantileTransformer(n_quantiles=9)])
@pytest.mark.parametrize("zone", ["Europe/Berlin", zoneinfo.ZoneInfo("America/New_York")])
def test_state_round_trips_without_pickle(transformer, zone):
    frame = make_frame().assign(day=pd.date_range("2024-03-01", periods=160, freq="7h", tz=zone), constant=1)
    frame["price"] = frame["price"].map("${:,.2f}".format)
    subsets, dates = [FrameSubset.from_frame(frame)], [("day", None, ["Hour", "Year"])]
    scaling = Scaling(quantiles=True, transformer=transformer)
    preprocessor = TabularPreprocessor(["a", "b", "price", "constant"], ["colour", "grade"], dates, scaling)
    expected = preprocessor.fit_transform(subsets)
    loaded = decode(encode(preprocessor), trusted=False)
    assert loaded.schema == expected.schema and loaded.column_types.equals(preprocessor.column_types)
    np.testing.assert_array_equal(loaded.transform(subsets).values, expected.values)


@pytest.mark.parametrize("sampler", ["gaussian", "conditional", "ddlk"])
def test_loaded_knockoffs_continue_the_sample_sequence(sampler, tmp_path):
    frame = make_frame(40)[["a", "count", "colour"]].astype({"a": "float32", "count": "Int8", "colour": "category"})
    global_state = torch.get_rng_state()
    knockoffs = Knockoffs(sampler, 0, progress=False).fit(frame)
    first_sample = knockoffs.sample(frame)
    knockoffs.save_model(tmp_path / "knockoffs.pt")
    copies = [load_estimator(tmp_path / "knockoffs.pt"), pickle.loads(pickle.dumps(knockoffs))]
    expected = knockoffs.sample(frame)
    assert not expected.equals(first_sample) and expected.dtypes.equals(frame.dtypes)
    for loaded in copies:
        pd.testing.assert_frame_equal(loaded.sample(frame), expected, check_exact=True)
    assert torch.equal(torch.get_rng_state(), global_state)


@pytest.mark.parametrize("is_regression", [False, True])
def test_placeholder_among_few_integers_is_missing_only_in_regression(is_regression):
    frame = pd.DataFrame({"y": ["1", "2", "?", None]})
    expected = [True, True, not is_regression, False]
    assert find_labeled_rows(frame, ["y"], "train", is_regression=is_regression).tolist() == expected
    assert make_label_mask(frame["y"], None, is_regression=is_regression).tolist() == expected
