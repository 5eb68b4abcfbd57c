"""A model as the planner sees it: a row of uncuttable parts, each with its cost in bytes."""

from dataclasses import dataclass, field, replace
from typing import Literal

from ..settings import Dtype, Quantize

PartRole = Literal["vision", "vision_block", "embedding", "layer", "norm", "head"]
GRAPH_SCALARS = 32 * 1024  # the small tensors that graphs keep, each rounded up by the allocator
SPANS = 64  # the most that batched attention cuts one row's keys into. A batch has so many, and one more for each row
MOST_SPLITS, SHORTEST_SPLIT, MOST_PARTIAL_SUMS = 8, 512, 65536


def most_splits(columns: int, outputs: int) -> int:
    """A kernel may cut a product along its columns, to keep a card busy. Each split leaves its own sums."""
    return max(1, min(MOST_SPLITS, columns // SHORTEST_SPLIT, MOST_PARTIAL_SUMS // outputs))


@dataclass(frozen=True)
class Shape:
    """The largest piece of work of each kind that the engine takes on, in tokens. None follows the number of cards."""

    context: int
    chunk: int  # of a prompt
    picture: int  # through the vision tower at once
    batch: int = 1  # sequences in a decode step, with one token each
    drafts: int = 0  # the most drafted tokens that one step verifies, for a sequence that has the model to itself

    @property
    def rows(self) -> int:
        """The most tokens in a decode step."""
        return max(self.batch, 1 + self.drafts)


@dataclass(frozen=True)
class Working:
    """The memory that a part needs while it runs, beyond weights and KV cache."""

    fixed: int = 0
    per_chunk_token: int = 0
    per_sequence: int = 0  # of a decode step
    per_state: int = 0  # the same, for copies of a recurrent state
    per_decode_step: int = 0
    per_drafted_token: int = 0  # of a step that verifies a draft, beyond what any row takes
    per_picture_token: int = 0
    per_context_token: int = 0
    per_context_pair: int = 0  # for a bias between every two positions

    def decoding(self, shape: Shape) -> int:
        row = self.per_sequence + self.per_state
        return self.per_decode_step + max(row * shape.batch, row + (row + self.per_drafted_token) * shape.drafts)

    def at(self, shape: Shape) -> int:
        return (
            self.fixed
            + max(self.per_chunk_token * shape.chunk, self.decoding(shape))
            + self.per_picture_token * shape.picture
            + self.per_context_token * shape.context
            + self.per_context_pair * shape.context**2
        )


@dataclass(frozen=True)
class TokenCost:
    """What decoding one token for one user takes of a part, on the path that will serve."""

    bytes: int = 0  # that are read and written
    kernels: int = 0
    nf4_products: int = 0  # bitsandbytes' 4-bit products, which take longer than their bytes would


@dataclass(frozen=True)
class Part:
    name: str
    role: PartRole
    weights: int
    kv_per_token: int = 0
    working: Working = field(default_factory=Working)
    tensors: dict[str, int] = field(default_factory=dict)  # each one's bytes, by its full name
    tied_to: str | None = None  # the part that owns the weights that this one shares
    state: int = 0  # of a recurrent layer, for each sequence
    captured: Working | None = None  # what a decode step needs, where the kernels make that less than `working`
    token: TokenCost = field(default_factory=TokenCost)

    @property
    def is_vision(self) -> bool:
        return self.role in ("vision", "vision_block")

    def cache(self, context: int) -> int:
        """What one sequence keeps here. A recurrent state is kept twice: as it is now, and as a snapshot."""
        return self.kv_per_token * context + 2 * self.state

    def draft_states(self, shape: Shape) -> int:
        """The recurrent states that are set aside at load, one for each drafted token of a step."""
        return self.state * shape.drafts if self.role == "layer" else 0

    def held(self, shape: Shape) -> int:
        """All that the part keeps between steps."""
        return self.weights + self.cache(shape.context) + self.draft_states(shape)

    def peak(self, shape: Shape) -> int:
        """A cache changes size between steps, one layer's keys or values at a time, and needs room for those."""
        return max(self.working.at(shape), self.kv_per_token * shape.context // 2)


# vLLM samples a clip again as it decodes it: to 32 frames, or for Qwen to 2 a second, unless the plain "opencv" loader
# is named. If the loader dropped no frame, Qwen3-VL's processor then samples in its place.
KEEPS_EVERY_FRAME = {
    "media_io_kwargs": {"video": {"video_backend": "opencv", "num_frames": -1, "fps": -1}},
    "mm_processor_kwargs": {"do_sample_frames": False},
}


@dataclass(frozen=True)
class Cuts:
    """What vLLM can do with a model."""

    heads: int
    kv_heads: int
    other_sizes: tuple[int, ...]  # that tensor parallel must divide
    tower_sizes: tuple[int, ...] = ()  # the same, unless every card runs the whole tower
    whole_towers: bool = False
    pipeline: bool = True
    first_layers: int = 1  # the fewest in the first stage: those that take vision features must all be there
    reasoning_parser: str = ""
    tool_parser: str = ""
    takes_video: bool = False

    def allows(self, tensor: int, stages: int) -> bool:
        return (
            not any(size % tensor for size in (self.heads, *self.other_sizes))
            and (self.kv_heads % tensor == 0 or tensor % self.kv_heads == 0)
            and (self.whole_towers or self.cuts_tower(tensor))
            and (self.pipeline or stages == 1)
        )

    def cuts_tower(self, tensor: int) -> bool:
        return not any(size % tensor for size in self.tower_sizes)


@dataclass(frozen=True)
class Footprint:
    """All that the planner knows of a model."""

    name: str
    dtype: Dtype
    parts: tuple[Part, ...]  # as the checkpoint stores them, in the order that data flows through them
    width: int  # of the language model
    limit: int  # the model's longest context
    chunked: bool = True  # an encoder reads its whole prompt at once
    pixels_per_token: int = 0  # where a picture's tokens follow its size
    least_picture: int = 0  # where they do not: the tokens of one picture
    takes_video: bool = False
    quantized: dict[Quantize, tuple[Part, ...]] = field(default_factory=dict)  # the parts, if quantized at loading
    quantized_by: str = ""  # the method, if the checkpoint comes quantized and stays so
    packed_bits: int = 0  # of its widest matrices, if the engine's kernels read them as the checkpoint stores them
    kernels: bool = True  # whether the engine's Triton kernels run
    uncapturable: str = ""  # why it cannot decode from CUDA graphs, if it cannot
    has_experts: bool = False
    batched: bool = True  # if not, one request runs at a time
    drafts: int = 0  # as in a Shape
    draft_head: Part | None = None  # the checkpoint's own, if that is to draft
    renames: dict[str, str] = field(default_factory=dict)  # module names in older releases of transformers
    cuts: Cuts | None = None  # None if vLLM cannot run it

    @property
    def quantizations(self) -> tuple[Quantize, ...]:
        """The quantizations that the model can take, from the least to the most."""
        return "none", *self.quantized

    def at(self, quantize: Quantize) -> "Footprint":
        parts = self.parts if quantize == "none" else self.quantized[quantize]
        return replace(self, parts=parts, quantized={})

    def drafting(self, drafts: int, with_head: bool) -> "Footprint":
        """The model as it runs with such drafts. The draft head counts as part of the norm whose output it reads."""
        if not (with_head and (head := self.draft_head)):
            return replace(self, drafts=drafts, draft_head=None)
        norm = next(part for part in self.parts if part.name == head.tied_to)
        joined = replace(
            norm,
            weights=norm.weights + head.weights,
            kv_per_token=head.kv_per_token,
            state=head.state,
            working=head.working,
        )
        return replace(self, drafts=drafts, parts=tuple(joined if part is norm else part for part in self.parts))

    def graph_memory(self, shape: Shape) -> int:
        """What CUDA graphs keep on a card: one layer's working memory, and as much for their inputs and outputs."""
        layers = (part.captured or part.working for part in self.parts if part.role == "layer")
        rows = shape.batch + (1 + shape.drafts if shape.drafts else 0)  # the verifying steps have graphs of their own
        return GRAPH_SCALARS + max(one.fixed + one.decoding(shape) + one.per_sequence * rows for one in layers)

    @property
    def vision_weights(self) -> int:
        return sum(part.weights for part in self.parts if part.is_vision)

    def shape(self, context: int, max_pixels: int | None = None, batch: int = 1) -> Shape:
        """Wide models get chunks long enough for one thread to keep the cards fed; short contexts get short ones."""
        chunk = min(1024, max(256, _power_of_two(self.width)), max(64, _power_of_two(context // 8)))
        if not self.pixels_per_token:
            picture = self.least_picture * (max(1, chunk // 256) if self.takes_video else 1)
        elif not self.batched:  # all of a prompt's frames go through the tower at once
            picture = context // 2
        elif max_pixels:
            picture = min(context // 2, max(4, max_pixels // self.pixels_per_token))
            picture = max(picture, min(chunk, 8 * picture))  # small frames still go through several at a time
        else:
            picture = min(context // 2, chunk * (2 if self.width >= 1024 else 1))
        return Shape(context, chunk if self.chunked else context, picture, batch if self.batched else 1, self.drafts)


def _power_of_two(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)
