"""One file for each regulariser. A schedule or the adaptive policy sets its strength."""
