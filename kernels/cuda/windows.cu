// Windows that slide over (images, channels, height, width): convolution's gather and scatter, and
// max and average pooling with their adjoints.
//
// Idea: every kernel gathers. An adjoint's thread owns one element of the image and visits the
// windows that hold it, in a fixed order, so nothing needs atomics or a buffer of zeros. Adjacent
// threads take adjacent elements of a row. A large pooling window is shared by up to a warp, whose
// lanes take adjacent taps, so that pooling a whole plane reads it in order too.
//
// Traffic: each operand is read once and each result written once; what overlapping windows read
// again comes from the cache. Accesses are single elements, as a shifted row has no alignment.
// That leaves the kernels bound by their index arithmetic, so along an axis it is 32-bit.

// For a >= 0. Most strides and dilations are 1 or 2, and a division costs dozens of instructions.
__device__ inline int quotient(int a, int step) { return step <= 2 ? a >> (step - 1) : a / step; }

struct Range {
    int first, count;
};

// Share `number` of `shares` equal ones of `length`, rounded outwards.
__device__ inline Range share_of(i64 number, i64 shares, i64 length) {
    const i64 first = number * length / shares;
    return {int(first), int(((number + 1) * length + shares - 1) / shares - first)};
}

// See `Axis` in windows.py. A kernel of 0 means adaptive windows.
struct Axis {
    int size, windows, kernel, stride, padding, dilation;

    __device__ int place(int window, int tap) const {
        return window * stride + tap * dilation - padding;
    }

    __device__ bool holds(int at) const { return (unsigned)at < (unsigned)size; }

    // The window that has this tap at `at`, or -1.
    __device__ int window_with(int tap, int at) const {
        const int start = at + padding - tap * dilation;
        if (start < 0) return -1;
        const int window = quotient(start, stride);
        return window * stride == start && window < windows ? window : -1;
    }

    // The taps of a window that lie within the axis, `dilation` apart.
    __device__ Range taps_of(int window) const {
        if (!kernel) return share_of(window, windows, size);
        int first = place(window, 0), last = place(window, kernel - 1);
        if (first < 0) first += quotient(dilation - 1 - first, dilation) * dilation;
        if (last >= size) last = size - 1;
        return {first, last < first ? 0 : quotient(last - first, dilation) + 1};
    }

    // The windows that reach over `at`. Dilated ones may have no tap there.
    __device__ Range windows_over(int at) const {
        if (!kernel) return share_of(at, size, windows);
        const int beyond = at - place(0, kernel - 1), begun = quotient(at + padding, stride) + 1;
        const int first = beyond > 0 ? quotient(beyond + stride - 1, stride) : 0;
        return {first, (begun < windows ? begun : windows) - first};
    }

    // This axis's factor of the divisor of an average.
    __device__ i64 counted(int window, bool counts_padding) const {
        if (!counts_padding || !kernel) return taps_of(window).count;
        const int left = size + padding - place(window, 0);
        return left < kernel ? left : kernel;
    }
};

template <int NUMBER>
__device__ inline Axis axis(const Table<int>& axes) {
    constexpr int AT = 6 * NUMBER;
    return {axes.at[AT],     axes.at[AT + 1], axes.at[AT + 2],
            axes.at[AT + 3], axes.at[AT + 4], axes.at[AT + 5]};
}

struct Position {
    i64 plane;
    int row, column;
};

__device__ inline Position position(i64 index, i64 height, i64 width) {
    const i64 line = index / width, plane = line / height;
    return {plane, int(line - plane * height), int(index - line * width)};
}

// Where the rows of one plane's taps begin among the columns, and how far apart they are.
struct Rows {
    i64 start, step;
};

__device__ inline Rows rows_of(
    i64 plane, i64 images, i64 channels, bool merged, const Axis& down, const Axis& across) {
    const i64 taps = (i64)down.kernel * across.kernel, windows = (i64)down.windows * across.windows;
    if (!merged) return {plane * taps * windows, windows};
    const i64 image = plane / channels, channel = plane - image * channels;
    return {(channel * taps * images + image) * windows, images * windows};
}

extern "C" __global__ void unfold(
    real* columns, const real* x, i64 images, i64 channels, bool merged, Table<int> axes) {
    const Axis down = axis<0>(axes), across = axis<1>(axes);
    const i64 size = images * channels * down.windows * across.windows;
    for (i64 index = grid_x(); index < size; index += grid_width()) {
        const Position at = position(index, down.windows, across.windows);
        const Rows rows = rows_of(at.plane, images, channels, merged, down, across);
        i64 to = rows.start + (i64)at.row * across.windows + at.column;
        for (int i = 0; i < down.kernel; ++i) {
            const int row = down.place(at.row, i);
            const i64 line = (at.plane * down.size + row) * across.size;
            for (int j = 0; j < across.kernel; ++j, to += rows.step) {
                const int column = across.place(at.column, j);
                columns[to] = down.holds(row) && across.holds(column) ? x[line + column] : real(0);
            }
        }
    }
}

extern "C" __global__ void fold(
    real* x, const real* columns, i64 images, i64 channels, bool merged, Table<int> axes) {
    const Axis down = axis<0>(axes), across = axis<1>(axes);
    const i64 size = images * channels * down.size * across.size;
    for (i64 index = grid_x(); index < size; index += grid_width()) {
        const Position at = position(index, down.size, across.size);
        const Rows rows = rows_of(at.plane, images, channels, merged, down, across);
        real sum = 0;
        for (int i = 0; i < down.kernel; ++i) {
            const int row = down.window_with(i, at.row);
            if (row < 0) continue;
            const i64 taps = rows.start + (i64)i * across.kernel * rows.step;
            const i64 line = taps + (i64)row * across.windows;
            for (int j = 0; j < across.kernel; ++j) {
                const int column = across.window_with(j, at.column);
                if (column >= 0) sum += columns[line + j * rows.step + column];
            }
        }
        x[index] = sum;
    }
}

// Calls `visit(plane, place)` for this thread's share of the taps of window number `index`.
template <typename Visit>
__device__ inline void visit_taps(i64 index, const Axis& down, const Axis& across, Visit visit) {
    const Position at = position(index, down.windows, across.windows);
    const Range rows = down.taps_of(at.row), columns = across.taps_of(at.column);
    const i64 plane = at.plane * down.size * across.size;
    for (int i = 0, j = threadIdx.x;; j += blockDim.x) {
        for (; j >= columns.count && i < rows.count; j -= columns.count) ++i;
        if (i >= rows.count) return;
        const int row = rows.first + i * down.dilation;
        visit(plane, (i64)row * across.size + (columns.first + j * across.dilation));
    }
}

// The first of the largest elements seen, or the last NaN. It is the same in any order of offers.
struct Winner {
    real value = 0;
    i64 place = -1;

    __device__ void offer(real other, i64 at) {
        const bool wins = other != other ? value == value || at > place
                                         : other > value || (other == value && at < place);
        if (at >= 0 && (place < 0 || wins)) value = other, place = at;
    }
};

// In both pooling kernels the threads along x share a window.
extern "C" __global__ void max_pool(
    real* out, i64* indices, const real* x, i64 size, Table<int> axes) {
    const Axis down = axis<0>(axes), across = axis<1>(axes);
    each_row(size, [&](i64 index, bool inside) {
        Winner best;
        if (inside) {
            visit_taps(index, down, across, [&](i64 plane, i64 at) {
                best.offer(x[plane + at], at);
            });
        }
        for (int gap = blockDim.x / 2; gap > 0; gap /= 2) {
            const real value = __shfl_xor_sync(ALL_LANES, best.value, gap);
            best.offer(value, __shfl_xor_sync(ALL_LANES, best.place, gap));
        }
        if (inside && threadIdx.x == 0) out[index] = best.value, indices[index] = best.place;
    });
}

extern "C" __global__ void avg_pool(
    real* out, const real* x, i64 size, i64 divisor, bool counts_padding, Table<int> axes) {
    const Axis down = axis<0>(axes), across = axis<1>(axes);
    each_row(size, [&](i64 index, bool inside) {
        real sum = 0;
        if (inside) {
            visit_taps(index, down, across, [&](i64 plane, i64 at) { sum += x[plane + at]; });
        }
        for (int gap = blockDim.x / 2; gap > 0; gap /= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, gap);
        }
        if (!inside || threadIdx.x) return;
        const Position at = position(index, down.windows, across.windows);
        const i64 count =
            down.counted(at.row, counts_padding) * across.counted(at.column, counts_padding);
        out[index] = sum / real(divisor ? divisor : count);
    });
}

// Writes, for each element, the sum of `term(window, row, column, place)` over the windows that
// reach over it: each window's number, row and column, and the element's place in its plane.
template <typename Term>
__device__ inline void sum_windows(
    real* d_x, i64 size, const Axis& down, const Axis& across, Term term) {
    for (i64 index = grid_x(); index < size; index += grid_width()) {
        const Position at = position(index, down.size, across.size);
        const Range rows = down.windows_over(at.row), columns = across.windows_over(at.column);
        const i64 place = (i64)at.row * across.size + at.column;
        real sum = 0;
        for (int row = rows.first; row < rows.first + rows.count; ++row) {
            const i64 line = (at.plane * down.windows + row) * across.windows;
            for (int column = columns.first; column < columns.first + columns.count; ++column) {
                sum += term(line + column, row, column, place);
            }
        }
        d_x[index] = sum;
    }
}

extern "C" __global__ void max_pool_adjoint(
    real* d_x, const real* d_out, const i64* indices, i64 size, Table<int> axes) {
    sum_windows(d_x, size, axis<0>(axes), axis<1>(axes), [&](i64 window, int, int, i64 place) {
        return indices[window] == place ? d_out[window] : real(0);
    });
}

extern "C" __global__ void __launch_bounds__(256) avg_pool_adjoint(
    real* d_x, const real* d_out, i64 size, i64 divisor, bool counts_padding, Table<int> axes) {
    const Axis down = axis<0>(axes), across = axis<1>(axes);
    sum_windows(d_x, size, down, across, [&](i64 window, int row, int column, i64) {
        const i64 count =
            down.counted(row, counts_padding) * across.counted(column, counts_padding);
        return d_out[window] / real(divisor ? divisor : count);
    });
}
