cimport cython

cdef double _MAX_REWARD

cpdef bint as_flag(name, value) except -1
@cython.locals(reward=double)
cpdef double as_reward(value) except? -1
