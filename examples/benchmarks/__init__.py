"""Knockoff quality, speed and few-label accuracy."""
