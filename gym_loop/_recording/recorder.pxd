cimport cython

from gym_loop._base.checks cimport as_flag, as_reward
from gym_loop._estimators.kernel cimport Kernel, Stream

cdef Py_ssize_t _STATE, _ACTION, _REWARD, _NEXT_STATE, _TERMINATED, _TRUNCATED, _BEGINS, _WIDTH
cdef Py_ssize_t _CHUNK


@cython.final
cdef class Recorder:
    cdef public object origin, state_fn, estimator, name, state, index, actions, sink
    cdef public bint over, fresh, holding, with_actions, judging, optional, blind
    cdef public Py_ssize_t n_held, suspects
    cdef double[::1] held
    cdef Kernel kernel
    cdef Stream stream

    cpdef reset(self, observation)
    @cython.locals(checked=double, begins=bint, ended=bint, cut=bint)
    cpdef step(self, action, observation, reward, terminated, truncated)
    cpdef watch(self, action, outcome, key, bint resets_itself)
    cpdef dict reading(self)
    @cython.locals(at=Py_ssize_t, action_row=int)
    cdef write(
        self, state, action, double reward, next_state, bint terminated, bint truncated, bint begins
    )
    cpdef flush(self)
    cdef int row(self, index, state) except -1
    cdef final_state(self, observation)
    cdef to_state(self, observation)
    cdef state_of(self, observation)
