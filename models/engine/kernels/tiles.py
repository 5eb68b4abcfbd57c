"""The tile that each product's kernel works on. A tile sets the order of a sum, so it is never chosen by a timing."""

from typing import NamedTuple

import torch

from ...checkpoints.formats import Kind


class Tile(NamedTuple):
    outputs: int  # rows of the matrix, for one program
    columns: int  # of the matrix, in one step of its loop
    warps: int
    stages: int  # steps whose loads are under way together
    programs: int  # a product with fewer is split along its columns


FEWEST_ROWS, FEW_ROWS, MANY_ROWS, PROMPT_ROWS = 8, 16, 32, 64  # the rows of the inputs, for one program
Table = dict[tuple[Kind, int], Tile]

# By compute capability. `make bench ARGS=tiles` times the candidates on a real card, and prints that card's entry.
# These two were chosen from the compiler's output and the cards' sizes, and have not been swept.
# FEWEST_ROWS take the tile of FEW_ROWS, so that a row's sum has one order in both.
TILES: dict[tuple[int, int], Table] = {
    (8, 6): {
        ("plain", FEW_ROWS): Tile(64, 64, 4, 3, 320),
        ("plain", MANY_ROWS): Tile(64, 64, 4, 3, 320),
        ("int8", FEW_ROWS): Tile(64, 256, 4, 3, 240),
        ("int8", MANY_ROWS): Tile(64, 128, 4, 3, 240),
        ("fp8", FEW_ROWS): Tile(64, 128, 4, 3, 320),
        ("fp8", MANY_ROWS): Tile(64, 128, 4, 3, 240),
        ("int4", FEW_ROWS): Tile(64, 128, 4, 4, 320),
        ("int4", MANY_ROWS): Tile(64, 128, 4, 3, 320),
    },
    (9, 0): {
        ("plain", FEW_ROWS): Tile(64, 128, 4, 4, 260),
        ("plain", MANY_ROWS): Tile(64, 128, 4, 4, 260),
        ("int8", FEW_ROWS): Tile(64, 256, 4, 3, 390),
        ("int8", MANY_ROWS): Tile(64, 128, 4, 4, 390),
        ("fp8", FEW_ROWS): Tile(64, 128, 4, 4, 520),
        ("fp8", MANY_ROWS): Tile(64, 128, 4, 4, 390),
        ("int4", FEW_ROWS): Tile(64, 128, 4, 4, 650),
        ("int4", MANY_ROWS): Tile(64, 128, 4, 4, 520),
    },
}
FOR_A_PROMPT = Tile(128, 64, 8, 3, 0)  # of experts, which have many tokens each
IN_FLOAT32 = Tile(32, 32, 8, 2, 320)  # tensor cores would round, so each thread holds its own operands


def rows_at_once(rows: int) -> int:
    return next((block for block in (FEWEST_ROWS, FEW_ROWS) if rows <= block), MANY_ROWS)


def tile_for(kind: Kind, rows: int, inputs: torch.Tensor) -> Tile:
    """A card with no entry takes the H100's if it has as much shared memory as the A100, and else the 3090's."""
    if inputs.dtype == torch.float32:
        return IN_FLOAT32
    if rows == PROMPT_ROWS:
        return FOR_A_PROMPT
    major, minor = torch.cuda.get_device_capability(inputs.device)
    is_large = (major, minor) == (8, 0) or major in (9, 10)
    return TILES.get((major, minor), TILES[(9, 0) if is_large else (8, 6)])[kind, max(rows, FEW_ROWS)]
