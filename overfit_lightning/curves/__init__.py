"""Decisions as pure functions of numbers. Nothing here imports torch."""
