"""Arrays, and the encoding of any value as a small structure plus plain arrays."""
