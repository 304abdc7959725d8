cimport cython

cdef object _ARRAY, _NUMBERS, _DICT, _TUPLE


@cython.final
cdef class StateCache:
    cdef readonly dict states
    cdef object form
    cdef Py_ssize_t n_bytes

    cpdef find(self, observation)
    @cython.locals(i=Py_ssize_t, width=Py_ssize_t, data=bytes, known=dict, states=list, arrays=list)
    cpdef list find_all(self, space, batch, Py_ssize_t n)
    cdef learn(self, key, observation)


@cython.locals(parts=list, values=list)
cpdef key_of(observation)
@cython.locals(form=list)
cdef _gather(space, batch, Py_ssize_t n, list arrays)
