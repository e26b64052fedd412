"""What the callbacks do in a fit, for any training loop. It needs torch, and no Lightning."""
