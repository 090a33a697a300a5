"""`DenseHashTable`: a hash table in shared memory. `groups.py` describes the layout and the protocol."""
