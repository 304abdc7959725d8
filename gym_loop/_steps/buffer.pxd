cimport cython


@cython.final
cdef class StepBuffer:
    cdef readonly Py_ssize_t capacity, n_steps
    cdef readonly object states, actions
    cdef public object origin, listener
    cdef Py_ssize_t room, n_heard
    cdef object last_state
    cdef int last_row
    cdef double n_bytes, most_bytes
    cdef dict columns, streams, state_rows, action_rows
    cdef int[::1] stream, state, action, next_state
    cdef double[::1] reward
    cdef unsigned char[::1] terminated, truncated, begins

    @cython.locals(at=Py_ssize_t)
    cdef int write(
        self, int stream, state, action, double reward, next_state, bint terminated,
        bint truncated, bint begins,
    ) except -1
    cdef new_row(self, index, name)
