cimport cython

from gym_loop._core.kernel cimport Kernel, Stream, Tally


cdef class TDKernel(Kernel):
    cdef readonly long long k
    cdef readonly double step_exponent
    cdef public dict start_counts

    @cython.locals(tally=Tally)
    cdef open(self, Stream stream, state)
    cdef int advance(self, Stream stream, double reward, next_state, bint terminated) except -1
    cdef cut(self, Stream stream)
    @cython.locals(target=double, reward=double, tally=Tally)
    cdef learn(self, Stream stream)
