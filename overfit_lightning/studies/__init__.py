"""Cross-validation, search, ensembles and the other studies that train many models."""
