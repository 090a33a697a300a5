"""Segments, names, lifetimes, liveness, locking, waiting and allocation: what every shared structure stands on."""
