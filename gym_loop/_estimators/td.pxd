cimport cython

from gym_loop._base.checks cimport as_reward
from gym_loop._estimators.kernel cimport Kernel, RunningValue, Stream, row_of


@cython.final
cdef class TDStream(Stream):
    cdef public list waiting, rewards


cdef class TDKernel(Kernel):
    cdef readonly long long k
    cdef readonly double step_exponent
    cdef public dict start_counts

    @cython.locals(value=RunningValue)
    cpdef start_fragment(self, stream, state)
    @cython.locals(typed=TDStream)
    cpdef advance(self, stream, double reward, next_state, bint terminated)
    cpdef truncate(self, stream)
    @cython.locals(target=double, reward=double, step_size=double, value=RunningValue)
    cdef learn(self, TDStream stream)
