cimport cython

cdef long long _GOLDEN, _MASK, _AT_ONCE


@cython.final
cdef class MomentTable:
    cdef public double least_reward, greatest_reward, least_return, greatest_return
    cdef public double least_onward, greatest_onward
    cdef public bint terminated
    cdef public long long most_open
    cdef readonly long long serial
    cdef readonly Py_ssize_t n_cells
    cdef Py_ssize_t room, n_expected
    cdef int shift
    cdef object keys, numbers
    cdef int[::1] slots, expected
    cdef int[:] row, end, next_in_slot
    cdef double[:] size, reward, decay, scatter, slope, residual, final

    cdef int see_reward(self, double reward, bint terminated) except -1
    @cython.locals(
        old_size=double, old_reward=double, old_decay=double, share=double, reward_gap=double,
        decay_gap=double, new_size=double, weight=double, old_scatter=double, old_slope=double,
        error=double, pull=double, scatter=double,
    )
    cdef int add(self, Py_ssize_t cell, double size, double reward, double decay) except -1
    @cython.locals(old_scatter=double, slope_gap=double, share=double)
    cdef int pool_line(self, Py_ssize_t cell, double scatter, double slope) except -1
    cdef int add_loop(self, Py_ssize_t cell, double reward, double decay) except -1
    @cython.locals(
        i=Py_ssize_t, cell=Py_ssize_t, row="double[:]", end="double[:]", size="double[:]",
        reward="double[:]", decay="double[:]", scatter="double[:]", slope="double[:]",
        residual="double[:]", final="double[:]",
    )
    cpdef add_all(self, moments)
    @cython.locals(cell=Py_ssize_t)
    cdef Py_ssize_t cell(self, int row, int end) except -1
    cdef void expect(self, int row, int end) noexcept
    @cython.locals(i=Py_ssize_t)
    cdef void prefetch(self) noexcept
    cdef inline Py_ssize_t slot(self, int row, int end) noexcept
    @cython.locals(slot=Py_ssize_t)
    cdef inline int link(self, Py_ssize_t cell) except -1
    @cython.locals(cell=Py_ssize_t, room=object)
    cdef grow(self)
