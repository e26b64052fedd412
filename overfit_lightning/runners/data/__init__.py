"""The user's data, its splits and its batches."""
