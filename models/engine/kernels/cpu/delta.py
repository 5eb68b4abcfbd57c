"""One token of Qwen3.5's linear attention on the CPU. One core takes all rows of a head, since a draft's go in turn."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from . import language as k
from .attention import SOURCE, CacheTable
from .compiler import compiled
from .language import Value, Variable
from .norms import scaled
from .program import Program, arguments


def _states(given: Value, rows: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Gives each row, the address of the state that it goes on from, and that of the one which it leaves."""
    table, width, column = arguments(given, 3)
    for row in k.loop(0, rows):
        source = k.integer(table, row * width + SOURCE)
        yield row, k.integer(table, source * width + column), k.integer(table, row * width + column)


def _convolve(given: Value, part: Value, parts: Value, rows: Value, taps: int, precision: str) -> None:
    inputs, weight, mixed, channels = arguments(given + 8 * 3, 4)
    start, end = channels * part // parts, channels * (part + 1) // parts
    for row, source, target in _states(given, rows):
        for channel in k.loop(start, end):
            newest = k.load(inputs, row * channels + channel).spread(taps)
            window = k.load(source, channel * taps, taps, precision).pick(range(1, taps + 1), newest)
            k.store(window, target, channel * taps, precision)
            result = (window * k.load(weight, channel * taps, taps)).sum()
            k.store(k.rounded(result * k.sigmoid(result), precision), mixed, row * channels + channel)


def _apply_delta_rule(
    given: Value, part: Value, parts: Value, rows: Value, key_size: int, size: int, precision: str
) -> None:
    mixed, gate, strength, step, step_bias, log_rate, norm, output, key_heads, heads = arguments(given + 8 * 3, 10)
    epsilon, keys = k.load(given + 8 * 13), key_heads * key_size

    def inverse_length(address: Value) -> Value:
        vector = k.load(address, 0, key_size)
        return k.floats(1) / k.sqrt((vector * vector).sum() + 1e-6)

    for head in k.loop(part, heads, parts):
        for row, source, target in _states(given, rows):
            line, own = mixed + row * (keys * 2 + heads * size) * 4, row * heads + head
            query = line + head // (heads // key_heads) * (4 * key_size)
            key = query + keys * 4
            time = k.load(step, own) + k.load(step_bias, head)
            time = k.most(time, 0) + k.log(k.exp(k.least(time, time * -1)) + 1)
            decay = k.exp(k.exp(k.load(log_rate, head)) * time * -1)
            recalled, result = Variable(k.floats(0, size)), Variable(k.floats(0, size))
            for place in k.loop(0, key_size):
                state = k.load(source, (head * key_size + place) * size, size)
                recalled.set(k.fma(state, k.load(key, place), recalled.get()))
            error = k.load(line, keys * 2 + head * size, size) - recalled.get() * (decay * inverse_length(key))
            change = error * (k.sigmoid(k.load(strength, own)) * inverse_length(key))
            for place in k.loop(0, key_size):
                index = (head * key_size + place) * size
                state = k.fma(change, k.load(key, place), k.load(source, index, size) * decay)
                k.store(state, target, index)
                result.set(k.fma(state, k.load(query, place), result.get()))
            read = k.rounded(result.get() * (inverse_length(query) * key_size**-0.5), precision)
            normed = scaled(read, (read * read).sum() / size, k.load(norm, 0, size), epsilon, False, precision)
            gates = k.load(gate, own * size, size)
            k.store(k.rounded(normed * gates * k.sigmoid(gates), precision), output, own * size)


def advance(program: Program, module: Any, table: CacheTable, inputs: Tensor, *gate_strength_step: Tensor) -> Tensor:
    """Goes from the results of the module's four projections to the input of its last."""
    weight, channels, column = module.conv1d.weight, inputs.shape[1], table.columns[module.layer_idx]
    mixed, output = program.buffer(channels), program.buffer(module.value_dim)
    convolve = compiled(_convolve, weight.shape[-1], program.precision)
    program.add(convolve, table.lines, table.width, column, inputs, weight.float(), mixed, channels)
    rule = compiled(_apply_delta_rule, module.head_k_dim, module.head_v_dim, program.precision)
    weights = [one.float() for one in (module.dt_bias, module.A_log, module.norm.weight)]
    sizes = module.num_k_heads, module.num_v_heads, float(module.layer_norm_epsilon)
    program.add(rule, table.lines, table.width, column + 1, mixed, *gate_strength_step, *weights, output, *sizes)
    return output
