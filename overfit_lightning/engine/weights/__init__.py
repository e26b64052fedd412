"""The average of the weights, and the copy of the best."""
