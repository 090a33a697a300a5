"""A seeded campaign of random SIGKILLs under load. Run it with `make stress`."""
