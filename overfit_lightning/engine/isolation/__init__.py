"""Runs the user's code an extra time without leaving a trace."""
