"""A model as the planner sees it: a row of uncuttable parts, each with its cost in bytes."""

import operator
from dataclasses import dataclass, field, replace
from typing import Literal

from ..settings import Dtype, Quantize

PartRole = Literal["vision", "vision_block", "embedding", "layer", "norm", "head"]
GRAPH_SCALARS = 32 * 1024  # the small tensors that graphs keep, each rounded up by the allocator
SPANS = 64  # the most that batched attention cuts one row's keys into. A batch has so many, and one more for each row
MOST_SPLITS, SHORTEST_SPLIT, MOST_PARTIAL_SUMS = 8, 512, 65536
# Up to so many tokens, the CPU runs offloaded experts sooner than all of those could be sent to the card.
ROWS_ON_THE_HOST = 32
MOST_CHOSEN = 32  # experts for one token
FEWEST_GENERIC_TOKENS = 256  # in a chunk of a model with no family, each of which costs the host hundreds of launches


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
    per_sliced_token: int = 0  # the same, for work that is done on a slice of the pictures at a time
    slice_tokens: int = 0
    least_chunk: int = 0  # where a chunk must hold a whole picture
    per_context_token: int = 0
    per_context_pair: int = 0  # for a mask or a bias between each token of a chunk and each of the context

    def decoding(self, shape: Shape) -> int:
        row = self.per_sequence + self.per_state
        return self.per_decode_step + max(row * shape.batch, row + (row + self.per_drafted_token) * shape.drafts)

    def at(self, shape: Shape) -> int:
        chunk = max(shape.chunk, min(self.least_chunk, shape.context))
        return (
            self.fixed
            + max(self.per_chunk_token * chunk, self.decoding(shape))
            + self.per_picture_token * shape.picture
            + self.per_sliced_token * min(self.slice_tokens, shape.picture)
            + self.per_context_token * shape.context
            + self.per_context_pair * chunk * shape.context
        )


@dataclass(frozen=True)
class TokenCost:
    """What decoding one token for one user takes of a part, on the path that will serve."""

    bytes: int = 0  # that are read and written
    kernels: int = 0
    nf4_products: int = 0  # bitsandbytes' 4-bit products, which take longer than their bytes would
    in_8_bits: int = 0  # the bytes, among all, that a kernel reads as 8-bit weights
    in_4_bits: int = 0

    def __add__(self, other: "TokenCost") -> "TokenCost":
        return TokenCost(*map(operator.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "TokenCost") -> "TokenCost":
        return TokenCost(*map(operator.sub, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class PromptCost:
    """What reading a prompt takes of a part."""

    per_token: int = 0  # operations. The tower's are for each token that comes out of it
    per_key: int = 0  # operations for each earlier token that a token attends to
    window: int = 0  # the most of those, if there is a limit
    per_chunk: int = 0  # the bytes that are read and written for the weights


@dataclass(frozen=True)
class Experts:
    """A layer's experts, where they could lie in host memory."""

    weights: int
    token: TokenCost  # their part in the layer's cost
    chosen_bytes: int  # of those that one token goes to, as they are stored


@dataclass(frozen=True)
class VideoCost:
    """About how a model samples a video. It gives up the frames' size first, and then frames."""

    fps: float = 0
    most_frames: int = 0
    most_tokens: float = 0  # of a frame
    least_tokens: float = 0
    markup: float = 0  # the tokens between two frames

    def sample(self, seconds: float, room: int) -> tuple[int, int]:
        """Gives the frames and the tokens of a video, where so many tokens have room."""
        if not self.most_frames:
            return 0, 0
        fitting = room / (self.least_tokens + self.markup)
        frames = max(1, int(min(seconds * self.fps, self.most_frames, fitting)))
        return frames, int(min(room, frames * (self.most_tokens + self.markup)))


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
    prompt: PromptCost = field(default_factory=PromptCost)
    experts: Experts | None = None  # those that it has on its card
    offloaded: Experts | None = None  # those that it has in host memory
    window: int = 0  # what a sliding window keeps, with its snapshot if one is taken

    def without_experts(self) -> "Part":
        """The part with its experts in host memory."""
        assert self.experts
        return replace(
            self,
            weights=self.weights - self.experts.weights,
            working=replace(self.working, per_decode_step=0),
            token=self.token - self.experts.token,
            experts=None,
            offloaded=self.experts,
        )

    @property
    def is_vision(self) -> bool:
        return self.role in ("vision", "vision_block")

    def cache(self, context: int) -> int:
        """What one sequence keeps here. A recurrent state is kept twice: as it is now, and as a snapshot."""
        return self.kv_per_token * context + self.window + 2 * self.state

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
    sees: str = "nothing"  # as its family does
    video: VideoCost = field(default_factory=VideoCost)
    parameters: int = 0
    active_parameters: int = 0  # of those, the ones that a token uses
    supports_flash: bool = True
    unpacked: int = 0  # how many of the checkpoint's quantized matrices are unpacked as they load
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
    staged_layers: int = 0  # how many layers' offloaded experts a card has room for, while it reads a prompt
    chunk_factor: int = 1  # by which its chunks are longer than usual

    @property
    def takes_video(self) -> bool:
        """Whether it takes a video in pieces, which copies of the tower can share."""
        return self.sees == "everything"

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

    @property
    def layers_with_experts(self) -> int:
        return sum(bool(part.experts) for part in self.parts)

    def offloading(self, count: int, staged_layers: int, chunk_factor: int) -> "Footprint":
        """The model with so many layers' experts in host memory.

        Those layers are spread evenly, so that every card has its share, and copies hide behind the other layers.
        """
        able = [part.name for part in self.parts if part.experts]
        chosen = {able[number * len(able) // count] for number in range(count)}
        parts = tuple(part.without_experts() if part.name in chosen else part for part in self.parts)
        return replace(self, parts=parts, staged_layers=min(staged_layers, count), chunk_factor=chunk_factor)

    def staging_memory(self, shape: Shape) -> int:
        """What a card with offloaded experts keeps for them: room for some layers, and the rows that go to the CPU."""
        if not self.staged_layers:
            return 0
        largest = max(part.offloaded.weights for part in self.parts if part.offloaded)
        return self.staged_layers * largest + max(shape.rows, ROWS_ON_THE_HOST) * (self.width + MOST_CHOSEN) * 8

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
        chunk = min(context, chunk * self.chunk_factor if self.batched else max(chunk, FEWEST_GENERIC_TOKENS))
        return Shape(context, chunk if self.chunked else context, picture, batch if self.batched else 1, self.drafts)


def _power_of_two(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)
