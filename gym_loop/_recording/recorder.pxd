cimport cython

from gym_loop._base.checks cimport as_flag, as_reward
from gym_loop._estimators.kernel cimport Kernel, RunningValue, Stream
from gym_loop._steps.buffer cimport StepBuffer

cdef object _INTEGER


@cython.final
cdef class Recorder:
    cdef public object origin, state_fn, estimator, name, state, overwrites, seen, last_seen
    cdef public bint over, fresh, with_actions, judging, optional, blind, as_it_is
    cdef public Py_ssize_t buffer_stream
    cdef public StepBuffer buffer
    cdef Kernel kernel
    cdef Stream stream

    cpdef reset(self, observation)
    @cython.locals(checked=double, begins=bint, ended=bint, cut=bint)
    cpdef step(self, action, observation, reward, terminated, truncated, info=*)
    cpdef watch(self, action, outcome, key, bint resets_itself)
    cpdef watch_reset(self, observation, info, key)
    @cython.locals(known=RunningValue)
    cpdef dict reading(self)
    cdef action_of(self, action)
    cdef final_state(self, observation)
    cpdef to_state(self, observation)
    cdef state_of(self, observation)
