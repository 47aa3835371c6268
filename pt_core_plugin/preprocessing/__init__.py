"""From DataFrames, as users have them, to rows of numbers."""
