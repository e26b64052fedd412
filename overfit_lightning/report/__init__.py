"""Figures. Nothing here imports torch."""
