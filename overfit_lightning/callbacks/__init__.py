"""The callbacks, one a file, and the measuring code that they share."""
