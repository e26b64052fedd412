"""Reads the log files of finished runs. No torch, unless the file is a checkpoint."""
