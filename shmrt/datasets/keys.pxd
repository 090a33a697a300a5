cpdef bytes as_bytes(object key, str what)
