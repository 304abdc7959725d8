cimport cython

from gym_loop._estimators.kernel cimport Kernel, RunningValue, Stream, row_of
from gym_loop._solve.moments cimport MomentTable

cdef double _DWARFED


@cython.final
cdef class Mark:
    cdef public int row, position, next_in_slot
    cdef public double total, discount
    cdef public long long clock, step


@cython.final
cdef class SegmentStream(Stream):
    cdef public double total, discount
    cdef public long long clock
    cdef int n_slots
    cdef readonly list open, slots
    cdef public Mark mark

    @cython.locals(mark=Mark)
    cpdef set_open(self, list marks)
    @cython.locals(mark=Mark)
    cpdef Mark new_mark(self, int row)
    @cython.locals(first=Mark, slot=Py_ssize_t)
    cdef inline int link(self, Mark mark) except -1


cdef class SegmentKernel(Kernel):
    cdef readonly bint loops
    cdef readonly double smoothing
    cdef readonly long long block_size, period, lifetime
    cdef public long long window_start, block_start
    cdef public MomentTable table
    cdef public list tables
    cdef object refreshed

    @cython.locals(typed=SegmentStream, table=MomentTable)
    cpdef advance(self, stream, double reward, next_state, bint terminated)
    @cython.final
    @cython.locals(row=Py_ssize_t, mark=Mark, value=RunningValue)
    cdef inline int arrive(self, SegmentStream stream, state) except -1
    @cython.final
    @cython.locals(table=MomentTable)
    cdef inline int finish(self, SegmentStream stream, Mark mark, RunningValue end) except -1
    @cython.final
    @cython.locals(value=RunningValue, reward=double, decay=double)
    cdef int file(
        self, MomentTable table, SegmentStream stream, Mark mark, RunningValue end, bint running
    ) except -1
    @cython.locals(typed=SegmentStream)
    cpdef start_fragment(self, stream, state)
    @cython.locals(end=RunningValue)
    cpdef truncate(self, stream)
    cdef count_truncation(self, MomentTable table, RunningValue end)
    @cython.final
    cdef inline int begin(self, SegmentStream stream, Mark mark) except -1
    @cython.locals(mark=Mark)
    cdef finish_all(self, SegmentStream stream, RunningValue end)
    @cython.locals(mark=Mark, kept=list, total=double, discount=double)
    cdef restart(self, SegmentStream stream, long long faded_by)
    @cython.locals(table=MomentTable, stream=SegmentStream, mark=Mark, end=RunningValue)
    cpdef MomentTable open_segments(self)
