"""Cross-validation, and the diagnostics that are made from repeated fits."""
