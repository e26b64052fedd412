"""The fast path: one small loop that runs the user's own steps for many jobs."""
