"""Finds out, by running the user's steps, where each remedy can act and whether it is safe."""
