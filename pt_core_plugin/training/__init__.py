"""Objectives, datasets, metrics, optimizers and the plain training loop. None of them depends on Lightning."""
