"""Encoded tables, targets and cross-validation splits."""
