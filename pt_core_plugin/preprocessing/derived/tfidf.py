"""TF-IDF of the word and character n-grams of texts in any script."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

from pt_core_plugin.state import stored

UNSEGMENTED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # from Thai to Chinese
_COMBINING_MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # `\w` does not match them.
# A token is a word, a symbol, or one character of a script that has no spaces.
TOKEN_PATTERN = re.compile(rf"(?:[^\W{UNSEGMENTED_SCRIPTS}]+|[{_COMBINING_MARKS}]+)+|\S")
_MAX_TERM_COUNT = 20_000
_MIN_TEXT_COUNT = 2  # A term of a single text cannot generalize, and would reveal that text.
_extract_character_ngrams = CountVectorizer(analyzer="char_wb", ngram_range=(2, 4), lowercase=False).build_analyzer()


class TermCounts(NamedTuple):
    """A matrix of shape (text_count, term_count), and the term of each column."""

    counts: sparse.csr_matrix
    terms: np.ndarray


@stored("vocabulary", "terms", "weights")
@dataclass
class Vocabulary:
    """Terms and their inverse document frequencies."""

    terms: list[str]
    weights: np.ndarray

    @classmethod
    def from_counts(cls, term_counts: TermCounts) -> "Vocabulary":
        """Keeps the most frequent terms that occur in several texts."""
        frequencies = term_counts.counts.getnnz(axis=0)
        indices = np.argsort(-frequencies, kind="stable")[:_MAX_TERM_COUNT]
        indices = indices[frequencies[indices] >= _MIN_TEXT_COUNT]
        indices = indices[np.argsort(term_counts.terms[indices])]  # The order of appearance would reveal texts.
        weights = 1 + np.log(term_counts.counts.shape[0] / frequencies[indices])
        return cls(term_counts.terms[indices].tolist(), weights.astype(np.float32))

    def compute_tfidf(self, term_counts: TermCounts) -> sparse.csr_matrix:
        """Returns rows of unit norm, of shape (text_count, len(self.terms))."""
        counts, terms = term_counts
        if not self.terms:
            return sparse.csr_matrix((counts.shape[0], 0), dtype=np.float32)
        destinations = pd.Index(self.terms).get_indexer(terms)
        sources = np.flatnonzero(destinations >= 0)
        entries = self.weights[destinations[sources]], (sources, destinations[sources])
        log_counts = sparse.csr_matrix((1 + np.log(counts.data), counts.indices, counts.indptr), counts.shape)
        return normalize(log_counts @ sparse.csr_matrix(entries, (len(terms), len(self.terms))), copy=False)


def count_terms(texts: Sequence[str]) -> list[TermCounts]:
    """Returns the counts of words and word pairs, and those of character n-grams within words.

    Strings are built only for the distinct pairs, and n-grams only for the distinct words. scikit-learn's vectorizers
    build them for each occurrence, which would take most of a fit.
    """
    text_indices, word_indices, words = _flatten([TOKEN_PATTERN.findall(text) for text in texts])
    word_counts = _count_pairs(text_indices, word_indices, (len(texts), len(words)))

    starts = np.flatnonzero(text_indices[:-1] == text_indices[1:])
    bigram_indices, bigram_keys = pd.factorize(word_indices[starts] * len(words) + word_indices[starts + 1])
    bigram_counts = _count_pairs(text_indices[starts], bigram_indices, (len(texts), len(bigram_keys)))
    first_indices, second_indices = np.divmod(bigram_keys, len(words))
    bigrams = (words + " ")[first_indices] + words[second_indices]

    source_indices, ngram_indices, ngrams = _flatten([_extract_character_ngrams(word) for word in words])
    ngram_counts = word_counts @ _count_pairs(source_indices, ngram_indices, (len(words), len(ngrams)))
    word_terms = TermCounts(sparse.hstack([word_counts, bigram_counts], format="csr"), np.append(words, bigrams))
    return [word_terms, TermCounts(ngram_counts, ngrams)]


def _flatten(term_lists: list[list[str]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each occurrence's list index and term index, and the distinct terms."""
    term_indices, terms = pd.factorize(np.array(list(chain.from_iterable(term_lists)), object))
    return np.arange(len(term_lists)).repeat([len(each) for each in term_lists]), term_indices, terms


def _count_pairs(row_indices: np.ndarray, column_indices: np.ndarray, shape: tuple[int, int]) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(len(row_indices), np.float32), (row_indices, column_indices)), shape)


def compute_tfidf(vocabularies: Sequence[Vocabulary], term_counts: Sequence[TermCounts]) -> sparse.csr_matrix:
    """Returns the concatenated TF-IDF matrices of the result of `count_terms`."""
    pairs = zip(vocabularies, term_counts, strict=True)
    return sparse.hstack([vocabulary.compute_tfidf(counts) for vocabulary, counts in pairs], format="csr")
