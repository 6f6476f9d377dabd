// The elementwise part of one LSTM step, and its adjoint. A state is rows x size. The gates are
// rows x 4 x size, in the order of `Gate`.
//
// Idea: a thread takes one hidden unit of one row, or 16 bytes of them, through all four gates and
// both states, so a step is one launch beside its matrix product. The activated gates are kept,
// and give the adjoint every slope but that of the cell state's tanh.
//
// Traffic, in states: the forward kernel reads 9 and writes 6. The adjoint reads 7 to 9, and
// writes 5.

enum Gate { ENTER, FORGET, CANDIDATE, LEAVE, GATES };

// Calls `visit` with the offsets of each of this thread's packs: in a state, and in the first gate.
template <int N, typename Visit>
__device__ inline void each_unit(i64 rows, i64 size, Visit visit) {
    for (i64 at = grid_x() * N; at < rows * size; at += grid_width() * N) {
        visit(at, at + at / size * (GATES - 1) * size);
    }
}

template <int N>
__device__ inline void lstm_step(
    real* gates, const real* of_input, const real* of_hidden, real* hidden, real* new_cell,
    const real* cell, i64 rows, i64 size) {
    each_unit<N>(rows, size, [&](i64 at, i64 first) {
        Pack<N> a[GATES], state = load<N>(cell + at), out;
        for (int gate = 0; gate < GATES; ++gate) {  // no store comes between, so all loads overlap
            const i64 place = first + gate * size;
            const Pack<N> x = load<N>(of_input + place), h = load<N>(of_hidden + place);
            for (int k = 0; k < N; ++k) a[gate].at[k] = x.at[k] + h.at[k];
        }
#pragma unroll
        for (int gate = 0; gate < GATES; ++gate) {
            for (real& z : a[gate].at) z = gate == CANDIDATE ? tanh(z) : 1 / (1 + exp(-z));
            store(gates + first + gate * size, a[gate]);
        }
        for (int k = 0; k < N; ++k) {
            state.at[k] = a[FORGET].at[k] * state.at[k] + a[ENTER].at[k] * a[CANDIDATE].at[k];
            out.at[k] = a[LEAVE].at[k] * tanh(state.at[k]);
        }
        store(new_cell + at, state);
        store(hidden + at, out);
    });
}

extern "C" __global__ void __launch_bounds__(256) lstm_cell(
    real* gates, const real* of_input, const real* of_hidden, real* hidden, real* new_cell,
    const real* cell, i64 rows, i64 size, int width) {
    if (width == 1) lstm_step<1>(gates, of_input, of_hidden, hidden, new_cell, cell, rows, size);
    else lstm_step<PACK>(gates, of_input, of_hidden, hidden, new_cell, cell, rows, size);
}

// The cotangent of a sigmoid's argument, given that of its `value`.
__device__ inline real before_sigmoid(real cotangent, real value) {
    return scale(cotangent, (1 - value) * value);
}

template <int N>
__device__ inline void lstm_step_back(
    real* d_gates, const real* gates, real* d_cell, const real* cell, const real* new_cell,
    const real* maybe_d_hidden, const real* maybe_d_more, const real* maybe_d_new, i64 rows,
    i64 size) {
    each_unit<N>(rows, size, [&](i64 at, i64 first) {
        Pack<N> a[GATES];
        for (int gate = 0; gate < GATES; ++gate) a[gate] = load<N>(gates + first + gate * size);
        const Pack<N> before = load<N>(cell + at), after = load<N>(new_cell + at);
        Pack<N> d_state = load_or<N>(maybe_d_new, at, 0);
        Pack<N> d_hidden = load_or<N>(maybe_d_hidden, at, 0);
        const Pack<N> d_more = load_or<N>(maybe_d_more, at, 0);
        for (int k = 0; k < N; ++k) d_hidden.at[k] += d_more.at[k];
#pragma unroll
        for (int k = 0; k < N; ++k) {
            const real enter = a[ENTER].at[k], forget = a[FORGET].at[k], leave = a[LEAVE].at[k];
            const real candidate = a[CANDIDATE].at[k], squashed = tanh(after.at[k]);
            const real d = d_state.at[k] + scale(d_hidden.at[k], leave * (1 - squashed * squashed));
            a[ENTER].at[k] = before_sigmoid(scale(d, candidate), enter);
            a[FORGET].at[k] = before_sigmoid(scale(d, before.at[k]), forget);
            a[CANDIDATE].at[k] = scale(scale(d, enter), (1 - candidate) * (1 + candidate));
            a[LEAVE].at[k] = before_sigmoid(scale(d_hidden.at[k], squashed), leave);
            d_state.at[k] = scale(d, forget);
        }
        for (int gate = 0; gate < GATES; ++gate) store(d_gates + first + gate * size, a[gate]);
        store(d_cell + at, d_state);
    });
}

// The hidden state's cotangent comes as two terms: in a sequence, that of the step's own output and
// that from the next step. A cotangent that is missing is zero.
extern "C" __global__ void __launch_bounds__(256) lstm_cell_adjoint(
    real* d_gates, const real* gates, real* d_cell, const real* cell, const real* new_cell,
    const real* maybe_d_hidden, const real* maybe_d_more, const real* maybe_d_new, i64 rows,
    i64 size, int width) {
    if (width == 1) {
        lstm_step_back<1>(d_gates, gates, d_cell, cell, new_cell, maybe_d_hidden, maybe_d_more,
                          maybe_d_new, rows, size);
    } else {
        lstm_step_back<PACK>(d_gates, gates, d_cell, cell, new_cell, maybe_d_hidden, maybe_d_more,
                             maybe_d_new, rows, size);
    }
}
