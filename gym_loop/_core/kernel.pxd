cimport cython

cdef double _MAX_REWARD

cpdef bint as_flag(name, value) except -1
@cython.locals(reward=double)
cpdef double as_reward(value) except? -1


@cython.final
cdef class Tally:
    cdef public long long row, count
    cdef public double numerator, denominator, guessed

    @cython.locals(weight=double)
    cdef int add(self, Tally end, double reward, double decay) except -1


@cython.final
cdef class Mark:
    cdef readonly Tally tally
    cdef public double total, discount
    cdef public long long clock, step
    cdef public bint listed


@cython.final
cdef class Stream:
    cdef public object state
    cdef public bint at_reset
    cdef public double total, discount
    cdef public long long clock
    cdef public dict marks
    cdef public Mark mark
    cdef public Tally tally
    cdef public list open, waiting, rewards


cdef class Kernel:
    cdef readonly double gamma
    cdef readonly object max_states, index
    cdef readonly dict rows, streams
    cdef public long long n_steps, chosen, due
    cdef public list tallies
    cdef public object history, schedule
    cdef public bint overflowed, stale

    @cython.final
    cdef int step(
        self, Stream stream, state, double reward, next_state, bint terminated, bint truncated
    ) except -1
    @cython.locals(checked=double)
    cpdef update(self, state, reward, next_state, terminated, truncated, name)
    @cython.locals(
        t=Py_ssize_t, states=list, own=list, rewards="const double[:]", here="const int[:]",
        there="const int[:]", begins="const unsigned char[:]",
        terminated="const unsigned char[:]", truncated="const unsigned char[:]",
    )
    cpdef run(self, Stream stream, steps)
    @cython.locals(tally=Tally)
    cpdef tuple read(self, state)
    @cython.locals(stream=Stream)
    cpdef Stream stream(self, name)
    cpdef begin_episode(self, Stream stream)
    cdef join(self, Stream stream, state)
    cdef end_episode(self, Stream stream, bint terminated)
    cpdef Tally find(self, state)
    @cython.locals(tally=Tally)
    cpdef Tally admit(self, state)
    cdef open(self, Stream stream, state)
    cdef int advance(self, Stream stream, double reward, next_state, bint terminated) except -1
    cdef cut(self, Stream stream)
