cimport cython

cdef long long _GOLDEN, _MASK


@cython.final
cdef class SumTable:
    cdef public double least_reward, greatest_reward, least_return, greatest_return
    cdef public bint terminated
    cdef public long long most_open
    cdef readonly Py_ssize_t size
    cdef Py_ssize_t room
    cdef int shift, touched
    cdef int[::1] keys, slots
    cdef double[::1] figures

    @cython.locals(at=Py_ssize_t, had=double, share=double, rise=double, run=double)
    cdef int add(self, Py_ssize_t cell, double size, double reward, double decay) except -1
    @cython.locals(had=double, slope=double, miss=double, scatter=double)
    cdef inline int tilt(self, Py_ssize_t at, double weight, double run, double rise) except -1
    cdef int add_loop(self, Py_ssize_t cell, double reward, double decay) except -1
    @cython.locals(x="double[::1]", i=Py_ssize_t, cell=Py_ssize_t, at=Py_ssize_t)
    cpdef add_all(self, sums)
    @cython.locals(cell=Py_ssize_t)
    cdef Py_ssize_t cell(self, int row, int end) except -1
    cdef void prefetch(self, int row, int end) noexcept
    cdef inline Py_ssize_t slot(self, int row, int end) noexcept
    @cython.locals(slot=Py_ssize_t)
    cdef inline int link(self, Py_ssize_t cell) except -1
    @cython.locals(cell=Py_ssize_t, room=object)
    cdef grow(self)
