cimport cython

from gym_loop._base.checks cimport as_flag, as_reward


@cython.final
cdef class RunningValue:
    cdef public long long row, count, cell, serial
    cdef public double numerator, denominator, unsupported

    @cython.locals(weight=double)
    cdef int add(self, RunningValue end, double reward, double decay) except -1
    cdef double estimate(self) except? -1


cdef class Stream:
    cdef public object state, given
    cdef public bint at_reset
    cdef public RunningValue value


@cython.final
cdef class EpisodeHistory:
    cdef public object first_state
    cdef public list starts, last_rewards
    cdef public bint starts_vary, aliased
    cdef public long long n_ended, n_terminated, n_gaps

    cdef int see_start(self, state) except -1


cdef class Kernel:
    cdef readonly double gamma
    cdef readonly object max_states, index, lock, acquire, release
    cdef readonly dict rows, streams
    cdef public long long n_steps, n_chosen, due
    cdef public list values
    cdef readonly EpisodeHistory history
    cdef public bint overflowed, stale

    @cython.final
    cdef int step(
        self, Stream stream, state, double reward, next_state, bint terminated, bint truncated
    ) except -1
    cpdef begin_episode(self, Stream stream)
    @cython.locals(history=EpisodeHistory)
    cdef jump(self, Stream stream, state)
    cdef end_episode(self, Stream stream, bint terminated)

    # `cpdef`, so that a subclass which is not compiled can override them.
    cpdef start_fragment(self, stream, state)
    cpdef advance(self, stream, double reward, next_state, bint terminated)
    cpdef truncate(self, stream)

    @cython.locals(checked=double, one_object=bint, stream=Stream)
    cpdef update(self, state, reward, next_state, terminated, truncated, name)
    @cython.locals(
        t=Py_ssize_t, names=list, tracked=list, reward="const double[:]", state="const int[:]",
        next_state="const int[:]", begins="const unsigned char[:]",
        terminated="const unsigned char[:]", truncated="const unsigned char[:]",
        paused="const unsigned char[:]", stream=Stream,
    )
    cpdef take_each(self, list streams, Py_ssize_t n_passed, steps)
    @cython.locals(value=RunningValue)
    cpdef tuple read(self, state)
    cpdef RunningValue running_value(self, state)
    @cython.locals(stream=Stream)
    cpdef Stream stream(self, name)
    cpdef RunningValue find(self, state)
    @cython.locals(value=RunningValue)
    cpdef RunningValue track(self, state)


cpdef long long row_of(RunningValue value) except? -1
