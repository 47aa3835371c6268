"""The continuous features that are derived from a text, date or categorical column, beside its own feature."""
