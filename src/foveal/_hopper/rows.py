"""A value for each row of a [row, column] tensor that is laid out like an accumulator."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def as_rows(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.jit
def by_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """To broadcast over `like`."""
    return as_rows(x, like)[:, None]


@gluon.jit
def row_max(x: gl.tensor) -> gl.tensor:
    """As a tree. `gl.max` takes a thread's values in one chain, each waiting for the last."""
    ROWS: gl.constexpr = x.shape[0]
    COLUMNS: gl.constexpr = x.shape[1]
    if COLUMNS > 8:
        found = row_max(gl.max(x.reshape(ROWS, 2, COLUMNS // 2), 1))
    else:
        found = gl.max(x, 1)
    return as_rows(found, x)


@gluon.jit
def some_columns(x: gl.tensor, FIRST: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    """Eight or more, from a multiple of their number on, so that no value moves between threads."""
    HALF: gl.constexpr = x.shape[1] // 2
    if x.shape[1] > COLUMNS:
        halves = gl.split(x.reshape(x.shape[0], 2, HALF).permute(0, 2, 1))
        found = some_columns(halves[FIRST // HALF], FIRST % HALF, COLUMNS)
    else:
        found = x
    return found
