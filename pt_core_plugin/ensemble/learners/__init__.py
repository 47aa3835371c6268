"""The base learners of the stacked ensemble, one for each module."""
