"""Intervals, thresholds and other arithmetic on scores. No torch."""
