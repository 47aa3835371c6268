"""The integration with pytorch-tabular. The docstring of each override names the fault that it corrects."""
