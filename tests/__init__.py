"""A regular package, so that worker processes find it before any installed one named ``tests``."""
