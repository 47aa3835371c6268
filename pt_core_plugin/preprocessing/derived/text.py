"""The features of a text column: latent semantic analysis of its n-grams, and counts of its characters."""

import unicodedata
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.utils import gen_batches
from sklearn.utils.extmath import randomized_svd

from pt_core_plugin.preprocessing.base import DerivedFeatures
from pt_core_plugin.preprocessing.categories import factorize_column
from pt_core_plugin.preprocessing.derived.tfidf import Vocabulary, compute_tfidf, count_terms
from pt_core_plugin.preprocessing.scaling import Scaling
from pt_core_plugin.state import stored

_MAX_COMPONENT_COUNT = 64
_MAX_TEXT_LENGTH = 5000  # in characters
_MAX_SAMPLE_TEXT_COUNT, _MAX_SAMPLE_CHARACTER_COUNT = 20_000, 5_000_000
_BATCH_CHARACTER_COUNT = 5_000_000
_POWER_ITERATION_COUNT = 2
_MIN_VARIANCE = 1e-9
_TOTAL_COMPONENT_STD, _STATISTIC_SCALE = 2.0, 0.5  # A numeric column has a standard deviation of about 1.
_MIN_CASED_DISTINCT_FRACTION = 0.9
_STATISTIC_NAMES = ("length", "word_count", "capital_fraction", "digit_fraction", "symbol_fraction")


@stored("text_features", "column", "vocabularies", "projection", "mean", "scale", "counts_capitals", "scaling")
@dataclass
class TextFeatures(DerivedFeatures):
    """SVD components of TF-IDF, which keep their relative scales, and five statistics. A missing text is empty.

    Attributes:
        vocabularies: The word n-grams and the character n-grams.
        projection: The SVD's axes as float16, of shape (term_count, component_count).
        mean: The mean of the projected texts, of shape (component_count,).
        scale: The factor of the centered components.
        counts_capitals: Whether letter case has an effect. It has none if values repeat, as categories do.
        scaling: The scaling of the statistics.
    """

    column: Hashable
    vocabularies: list[Vocabulary]
    projection: np.ndarray
    mean: np.ndarray
    scale: float
    counts_capitals: bool
    scaling: Scaling

    @classmethod
    def fit(cls, values: pd.Series) -> "TextFeatures | None":
        """Fits on a sample of the distinct texts, so a duplicated row adds no term. A constant column gives `None`."""
        text_indices, texts = factorize_texts(values)
        sample = _sample_distinct_texts(texts)
        if len(np.unique(text_indices)) < 2:
            return None
        term_counts = count_terms([text.casefold() for text in sample])
        vocabularies = [Vocabulary.from_counts(counts) for counts in term_counts]
        tfidf = compute_tfidf(vocabularies, term_counts)
        axes = np.zeros((min(_MAX_COMPONENT_COUNT, *tfidf.shape), tfidf.shape[1]), np.float32)
        if axes.size:
            _, _, axes = randomized_svd(tfidf, len(axes), n_iter=_POWER_ITERATION_COUNT, random_state=0)
        components = tfidf @ axes.T
        variance = float(components.var(0).sum())
        scale = _TOTAL_COMPONENT_STD / variance**0.5 if variance > _MIN_VARIANCE else 0.0

        counts_capitals = bool(len(texts) > _MIN_CASED_DISTINCT_FRACTION * (text_indices >= 0).sum())
        scaling = Scaling(quantiles=True)
        statistics = _compute_statistics([*sample, ""] if -1 in text_indices else sample, counts_capitals)
        scaling.fit(statistics, list(range(len(_STATISTIC_NAMES))), _STATISTIC_NAMES)
        projection = axes.T.astype(np.float16)
        return cls(values.name, vocabularies, projection, components.mean(0), scale, counts_capitals, scaling)

    @property
    def component_count(self) -> int:
        return len(self.mean)

    @property
    def part_names(self) -> list[str]:
        return [*(f"text_{index}" for index in range(self.component_count)), *_STATISTIC_NAMES]

    def transform(self, values: pd.Series, encoded: np.ndarray) -> np.ndarray:
        text_indices, texts = factorize_texts(values)
        projection = np.ascontiguousarray(self.projection, np.float32)
        features = np.empty((len(texts), len(self.part_names)), np.float32)
        batch_size = _BATCH_CHARACTER_COUNT * len(texts) // sum(len(text) + 1 for text in texts)
        for batch in gen_batches(len(texts), batch_size):
            tfidf = compute_tfidf(self.vocabularies, count_terms([text.casefold() for text in texts[batch]]))
            statistics = self.scaling.transform(_compute_statistics(texts[batch], self.counts_capitals))
            features[batch] = np.hstack([self.scale * (tfidf @ projection - self.mean), _STATISTIC_SCALE * statistics])
        return features[text_indices]


def factorize_texts(values: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Returns each row's index into the normalized, truncated texts, and those texts. The last, at -1, is empty."""
    text_indices, distinct_values = factorize_column(values)
    prefixes = (str(value).strip()[:_MAX_TEXT_LENGTH] for value in distinct_values)
    return text_indices, [*(unicodedata.normalize("NFKC", prefix).strip() for prefix in prefixes), ""]


def _sample_distinct_texts(texts: Sequence[str]) -> list[str]:
    """Returns a sample of bounded size that is independent of the row order. Variants of a text count once."""
    text_by_key = {" ".join(text.casefold().split()): text for text in sorted(texts) if text}
    keys = sorted(text_by_key)
    indices = np.random.default_rng(0).permutation(len(keys))[:_MAX_SAMPLE_TEXT_COUNT]
    sample = [text_by_key[keys[index]] for index in indices]
    return sample[: np.cumsum([len(text) for text in sample]).searchsorted(_MAX_SAMPLE_CHARACTER_COUNT, "right")]


def _compute_statistics(texts: Sequence[str], counts_capitals: bool) -> np.ndarray:
    """Returns the unscaled values of `_STATISTIC_NAMES`, of shape (text_count, 5)."""
    lengths, word_counts = np.array([(len(text), len(text.split())) for text in texts]).T
    characters = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<U1")
    is_symbol = ~(np.char.isalnum(characters) | np.char.isspace(characters))
    ends, statistics = lengths.cumsum(), [np.log1p(lengths), np.log1p(word_counts)]
    for mask in (np.char.isupper(characters) & counts_capitals, np.char.isdigit(characters), is_symbol):
        counts = np.diff(np.flatnonzero(mask).searchsorted(ends), prepend=0)
        statistics.append(counts / lengths.clip(min=1))
    return np.column_stack(statistics)
