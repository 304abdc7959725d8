cimport cython

from gym_loop._core.kernel cimport Kernel, Stream, as_flag, as_reward

cdef Py_ssize_t _WIDTH


@cython.final
cdef class Recorder:
    cdef public object state_fn, estimator, name, state, index
    cdef public bint over, fresh, hold
    cdef public Py_ssize_t n_held, suspects
    cdef double[::1] held
    cdef Kernel kernel
    cdef Stream stream

    cpdef reset(self, observation)
    @cython.locals(paid=double, begins=bint, ended=bint, cut=bint)
    cpdef step(self, observation, reward, terminated, truncated)
    cpdef watch(self, outcome, key, bint resets_itself)
    cpdef dict reading(self)
    @cython.locals(at=Py_ssize_t)
    cdef write(self, int here, double paid, int there, bint ended, bint cut, bint begins)
    cdef int row(self, state) except -1
    cdef to_state(self, observation)
