"""Turns jobs into fitted and scored models."""
