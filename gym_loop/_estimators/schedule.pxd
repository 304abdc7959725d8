from gym_loop._estimators.segments cimport SegmentKernel


cdef class ScheduledKernel(SegmentKernel):
    cdef public bint in_bulk
