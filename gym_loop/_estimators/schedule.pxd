from gym_loop._estimators.segments cimport SegmentKernel


cdef class ScheduledKernel(SegmentKernel):
    cdef bint in_bulk
