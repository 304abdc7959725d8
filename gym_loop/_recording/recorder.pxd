cimport cython

from gym_loop._base.checks cimport as_flag, as_reward
from gym_loop._estimators.kernel cimport Kernel, RunningValue, Stream
from gym_loop._steps.buffer cimport Cursor, StepBuffer
from gym_loop._steps.cache cimport StateCache

cdef object _INTEGER


@cython.final
cdef class Recorder:
    cdef public object origin, state_fn, estimator, name, state, overwrites, seen, last_seen
    cdef public bint over, fresh, with_actions, judging, optional, blind, as_it_is
    cdef public double episode_return
    cdef public long long episode_length
    cdef public Cursor cursor
    cdef public StepBuffer buffer
    cdef public list fellows
    cdef public StateCache cache
    cdef Kernel kernel
    cdef Stream stream

    cpdef reset(self, observation)
    cdef begin(self, observation, state)
    cpdef step(self, action, observation, reward, terminated, truncated, info=*)
    @cython.locals(checked=double, begins=bint, is_terminated=bint, is_truncated=bint)
    cdef record(self, action, observation, next_state, reward, terminated, truncated, info)
    cpdef bint needs_last(self, terminated) except -1
    cpdef bint doubts(self, last, first) except -1
    cpdef watch(self, action, outcome, key, bint resets_itself)
    cpdef watch_reset(self, observation, info, key)
    @cython.locals(known=RunningValue)
    cpdef dict reading(self)
    @cython.locals(known=RunningValue)
    cdef RunningValue running_value(self)
    cdef action_of(self, action)
    cdef final_state(self, observation)
    cpdef to_state(self, observation)
    cdef state_of(self, observation)
