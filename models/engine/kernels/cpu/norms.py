"""RMS norms on the CPU."""

from torch import Tensor

from . import language as k
from .compiler import compiled, lanes
from .language import Value, Variable
from .program import Program, arguments


def scaled(values: Value, mean_square: Value, weight: Value, epsilon: Value, centered: bool, precision: str) -> Value:
    """Finishes an RMS norm, and rounds where transformers does."""
    values = values * (k.floats(1) / k.sqrt(mean_square + epsilon))
    return k.rounded(values * (weight + 1) if centered else k.rounded(values, precision) * weight, precision)


def _add_and_normalize(given: Value, part: Value, parts: Value, rows: Value, centered: bool, precision: str) -> None:
    hidden, update, weight, added, normed, width = arguments(given, 6)
    epsilon = k.load(given + 8 * 6)
    for row in k.loop(part, rows, parts):
        squares = {count: Variable(k.floats(0, count)) for count in (lanes(), 1)}
        for column, count in k.strips(0, width, lanes()):
            place = row * width + column
            values = Variable(k.load(hidden, place, count))
            with k.when(update > 0):
                values.set(k.rounded(values.get() + k.load(update, place, count), precision))
            k.store(values.get(), added, place)
            squares[count].set(k.fma(values.get(), values.get(), squares[count].get()))
        mean = (squares[lanes()].get().sum() + squares[1].get()) / width.cast("sitofp", k.FLOAT)
        for column, count in k.strips(0, width, lanes()):
            place = row * width + column
            weights = k.load(weight, column, count)
            k.store(scaled(k.load(added, place, count), mean, weights, epsilon, centered, precision), normed, place)


def add_and_normalize(
    program: Program, hidden: Tensor, update: Tensor | None, weight: Tensor, epsilon: float, zero_centered: bool
) -> tuple[Tensor, Tensor]:
    """Gives the residual plus the update, if there is one, and the norm of that."""
    width = hidden.shape[1]
    added, normed = program.buffer(width), program.buffer(width)
    kernel = compiled(_add_and_normalize, zero_centered, program.precision)
    program.add(kernel, hidden, update, weight.float(), added, normed, width, float(epsilon))
    return added, normed
