"""Run these modules from the repository root, for example with `python -m examples.higgs`."""
