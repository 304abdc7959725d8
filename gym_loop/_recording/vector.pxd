cimport cython

from gym_loop._estimators.kernel cimport RunningValue
from gym_loop._recording.recorder cimport Recorder

cdef object _NEXT_STEP, _SAME_STEP, _ARRAY


@cython.final
cdef class VectorRecorder:
    cdef readonly list recorders, ended
    cdef readonly object mode
    cdef object space, action_space, values, counts
    cdef bint mode_is_guessed
    cdef double[::1] value_of
    cdef long long[::1] count_of

    @cython.locals(i=Py_ssize_t, n=Py_ssize_t, states=list, resets=list, recorder=Recorder)
    cpdef reset(self, observations, mask=*)
    @cython.locals(
        i=Py_ssize_t, n=Py_ssize_t, recorders=list, paid=list, terminations=list, truncations=list, taken=list,
        states=list, each=list, recorder=Recorder,
    )
    cpdef step(self, actions, observations, rewards, terminated, truncated, infos, dict lasts=*)
    @cython.locals(i=Py_ssize_t, recorder=Recorder, known=RunningValue)
    cpdef tuple readings(self)
    @cython.locals(states=list, fresh=list, recorder=Recorder)
    cpdef tuple present(self)
    cdef begin(self, Recorder recorder, observations, Py_ssize_t env, state)
    @cython.locals(recorder=Recorder, n=Py_ssize_t)
    cdef list states_in(self, observations)
    @cython.locals(recorder=Recorder, n=Py_ssize_t)
    cdef list actions_in(self, actions)


cdef list _listed(column, Py_ssize_t n)
