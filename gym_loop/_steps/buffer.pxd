cimport cython


@cython.final
cdef class Cursor:
    cdef int stream, row
    cdef object state, index


@cython.final
cdef class StepBuffer:
    cdef readonly Py_ssize_t capacity, n_steps
    cdef readonly object states, actions
    cdef public object origin, listener
    cdef Py_ssize_t room, n_heard
    cdef double n_bytes, most_bytes
    cdef dict columns, streams, state_rows, action_rows
    cdef int[::1] stream, state, action, next_state
    cdef unsigned int[::1] observed
    cdef double[::1] reward
    cdef unsigned char[::1] terminated, truncated, begins

    @cython.locals(at=Py_ssize_t)
    cdef int write(
        self, Cursor cursor, state, action, double reward, next_state, bint terminated,
        bint truncated, bint begins,
    ) except -1
    cdef observe(self, unsigned int before, unsigned int after)
    cdef new_row(self, index, name)
