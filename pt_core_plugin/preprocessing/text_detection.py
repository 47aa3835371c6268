"""The rule that distinguishes free text from categories and identifiers."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from pt_core_plugin.data.table import HIGH_CARDINALITY
from pt_core_plugin.preprocessing.categories import count_categories
from pt_core_plugin.preprocessing.derived.tfidf import TOKEN_PATTERN, UNSEGMENTED_SCRIPTS

_MIN_DISTINCT_COUNT = 10
_MIN_INFREQUENT_FRACTION = 0.2
_MAX_SAMPLE_COUNT, _MAX_PREFIX_LENGTH = 2000, 500
_MIN_PHRASE_FRACTION = 0.3
_MIN_SHARED_WORD_FRACTION = 0.2
_MAX_SHARED_WORD_FREQUENCY = 0.9  # A word of nearly all values, as in "Order 123", belongs to a template.
_PHRASE_PATTERN = re.compile(rf"\S[\s|;,]+\S|[{UNSEGMENTED_SCRIPTS}]{{3}}")
_FIELD_SEPARATORS = ",;|\t"


def is_text(column: pd.Series) -> bool:
    """Returns whether a column that holds neither numbers nor dates is text.

    It must have many distinct values, many of which have several words, and those values must share words. Ids,
    hashes, e-mail addresses and URLs consist of one word.
    """
    value_counts, _ = count_categories([column])
    del value_counts[None]
    counts = sorted(value_counts.values(), reverse=True)
    infrequent_row_count = max(sum(counts[HIGH_CARDINALITY:]), counts.count(1))
    if len(counts) < _MIN_DISTINCT_COUNT or infrequent_row_count < _MIN_INFREQUENT_FRACTION * sum(counts):
        return False
    values = sorted(str(value).strip()[:_MAX_PREFIX_LENGTH].casefold() for value in value_counts)
    sample = [values[index] for index in np.random.default_rng(0).permutation(len(values))[:_MAX_SAMPLE_COUNT]]
    phrase_fraction = np.mean([bool(_PHRASE_PATTERN.search(value)) for value in sample])
    if phrase_fraction < _MIN_PHRASE_FRACTION or _are_unsplit_lines(column.name, sample):
        return False
    word_sets = [{token for token in TOKEN_PATTERN.findall(value) if token[0].isalpha()} for value in sample]
    word_counts = Counter(word for words in word_sets for word in words)
    max_count = _MAX_SHARED_WORD_FREQUENCY * len(sample)
    shared_words = {word for word, count in word_counts.items() if 1 < count <= max_count}
    return bool(np.mean([bool(words & shared_words) for words in word_sets]) >= _MIN_SHARED_WORD_FRACTION)


def _are_unsplit_lines(name: Hashable, values: Sequence[str]) -> bool:
    """Returns whether the name and the values are the lines of a file that was read with the wrong separator."""
    field_counts = {separator: str(name).count(separator) for separator in _FIELD_SEPARATORS if separator in str(name)}
    return any(all(value.count(separator) >= count for value in values) for separator, count in field_counts.items())
