"""The physics of the papers' processes."""
