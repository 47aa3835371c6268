"""Recognition of the rows that had a label in `fit`, in a table that may have been extended, sorted or cast."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pt_core_plugin.data.frames import FrameSubset
from pt_core_plugin.preprocessing.derived.text import factorize_texts
from pt_core_plugin.preprocessing.parsing import parse_numbers
from pt_core_plugin.preprocessing.preprocessor import TabularPreprocessor
from pt_core_plugin.state import stored


@stored("labeled_rows", "value_hashes", "index_hashes")
@dataclass
class LabeledRows:
    """64-bit hashes of the labeled rows.

    Attributes:
        value_hashes: A hash of each row's feature values.
        index_hashes: A hash of each row's index label. It distinguishes rows whose values are equal.
    """

    value_hashes: np.ndarray
    index_hashes: np.ndarray

    @classmethod
    def from_subset(cls, subset: FrameSubset, preprocessor: TabularPreprocessor) -> "LabeledRows":
        value_hashes = np.concatenate([_hash_values(chunk, preprocessor) for chunk in subset.iterate_chunks()])
        return cls(value_hashes, pd.util.hash_pandas_object(subset.frame.index[subset.positions]).to_numpy())

    def find_candidates(self, frame: pd.DataFrame, preprocessor: TabularPreprocessor, min_count: int) -> np.ndarray:
        """Returns the positions of the unlabeled rows of `frame`.

        Rows that equal a labeled row are left out, unless fewer than `min_count` would remain. In that case, only as
        many are left out as were labeled, starting with those whose index label also matches.
        """
        hashes = LabeledRows.from_subset(FrameSubset.from_frame(frame), preprocessor)
        is_new = ~np.isin(hashes.value_hashes, self.value_hashes)
        if is_new.sum() >= min_count:
            return np.flatnonzero(is_new)
        is_same_index = np.isin(hashes.value_hashes ^ hashes.index_hashes, self.value_hashes ^ self.index_hashes)
        ordered = pd.Series(hashes.value_hashes).take(np.argsort(~is_same_index, kind="stable"))
        labeled_counts = ordered.map(pd.Series(self.value_hashes).value_counts()).fillna(0)
        return np.sort(ordered.index[ordered.groupby(ordered).cumcount() >= labeled_counts])


def _hash_values(frame: pd.DataFrame, preprocessor: TabularPreprocessor) -> np.ndarray:
    """Hashes the categories, the texts and the unscaled numbers, which are rounded so that float32 gives the same."""
    names = [name for name in preprocessor.continuous if name not in preprocessor.ignored]
    numbers = parse_numbers(frame[names], preprocessor.column_formats).astype(np.float32)
    category_indices = preprocessor.transform([FrameSubset.from_frame(frame)], is_training=True).categorical.numpy()
    values = np.nan_to_num(np.hstack([numbers, category_indices]), nan=np.inf) + 0.0  # Adding 0 turns -0 into 0.
    if values.shape[1] == 0:
        return np.zeros(len(frame), np.uint64)
    columns = pd.DataFrame(values)
    for name in preprocessor.text_columns:
        text_indices, texts = factorize_texts(frame[name])
        columns[columns.shape[1]] = np.array(texts, object)[text_indices]
    return pd.util.hash_pandas_object(columns, index=False).to_numpy()
