"""Bagging, boosting, and models that predict as one."""
