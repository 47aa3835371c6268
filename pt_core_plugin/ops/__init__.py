"""Low-level operations that are faster than their library equivalents, and equal to them up to rounding."""
