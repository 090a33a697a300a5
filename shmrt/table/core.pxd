from shmrt.table.columns cimport Codec, Column
from shmrt.table.store cimport Store


cdef class TableCore:
    cdef public Store _store
    cdef public Codec _keys
    cdef public Codec _values
    cdef public Column _default
    cdef public bint _is_readonly

    cdef Store reader(self)
    cdef Store writer(self)
    cdef Codec values_for(self, str method)
    cdef Column one_key(self, object key)
    cdef object fetch(self, object key, object fallback)
    cdef object result(self, Column out)
