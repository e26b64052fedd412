"""Reads what steps give, and scores training data as validation would."""
