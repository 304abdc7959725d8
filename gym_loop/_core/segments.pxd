cimport cython

from gym_loop._core.kernel cimport Kernel, Mark, Stream, Tally
from gym_loop._core.moments cimport SumTable

cdef double _DWARFED
cdef Py_ssize_t _SPARE_MARKS


cdef class SegmentKernel(Kernel):
    cdef readonly bint loops
    cdef readonly long long block_size, period, lifetime
    cdef public long long horizon, block_began
    cdef public SumTable table
    cdef public list tables

    cdef int advance(self, Stream stream, double reward, next_state, bint terminated) except -1
    @cython.final
    @cython.locals(mark=Mark, tally=Tally)
    cdef inline int arrive(self, Stream stream, state) except -1
    @cython.final
    @cython.locals(began=cython.longlong, tally=Tally, table=SumTable, reward=double, decay=double)
    cdef inline int finish(self, Stream stream, Mark mark, Tally end) except -1
    @cython.final
    cdef inline int file(
        self, SumTable table, Tally tally, Tally end, double reward, double decay
    ) except -1
    cdef open(self, Stream stream, state)
    @cython.locals(end=Tally)
    cdef cut(self, Stream stream)
    cdef count_cut(self, SumTable table, Tally end)
    @cython.final
    cdef inline int begin(self, Stream stream, Mark mark) except -1
    @cython.locals(mark=Mark)
    cdef finish_all(self, Stream stream, Tally end)
    @cython.locals(mark=Mark, marks=list, total=double, discount=double)
    cdef restart(self, Stream stream, long long faded_by)
    @cython.locals(table=SumTable, stream=Stream, mark=Mark, end=Tally, reward=double)
    cpdef SumTable open_segments(self)
