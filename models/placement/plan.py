"""A finished plan: what goes where, and what it will take on each card."""

import hashlib
from dataclasses import dataclass, field

from ..hardware.cards import Card, Place
from ..notes import Note, Text
from ..results import PlanSummary, ShareSummary
from ..settings import Dtype, Quantize
from ..thinking import Thinking
from .footprint import Footprint, Shape

Assignment = dict[str, Place]  # every part's place, by its name
DeviceMap = dict[str, Place]  # as transformers takes it: a name may be that of any module


@dataclass
class Share:
    """One card's part in a plan.

    `kv_cache` includes `states`, and `working` includes `vision_copy`, `graphs`, `draft_states` and `staging`.
    """

    card: Card
    reserve: int
    weights: int = 0
    kv_cache: int = 0
    working: int = 0
    states: int = 0  # what the recurrent layers keep for one sequence
    vision_copy: int = 0
    graphs: int = 0
    draft_states: int = 0
    staging: int = 0  # for offloaded experts
    holds: list[str] = field(default_factory=list)  # in words: the vision side, runs of layers, the head
    layers: list[int] = field(default_factory=list)  # of the language model, by number
    has_vision: bool = False

    @property
    def layer_runs(self) -> str:
        return _runs(self.layers)

    @property
    def planned(self) -> int:
        return self.weights + self.kv_cache + self.working

    @property
    def set_aside(self) -> int:
        """The working memory that is taken at load, and kept."""
        return self.vision_copy + self.graphs + self.draft_states + self.staging

    @property
    def room(self) -> int:
        return self.card.free - self.reserve - self.planned

    @property
    def fits(self) -> bool:
        return not self.holds or self.room >= 0

    def summary(self) -> ShareSummary:
        return ShareSummary.model_validate(vars(self) | vars(self.card))


@dataclass
class Plan:
    model: str
    dtype: Dtype
    quantize: Quantize
    footprint: Footprint
    shape: Shape
    assignment: Assignment
    shares: list[Share]
    attention: str = "sdpa"
    graphs: bool = False  # whether decode steps are replayed from CUDA graphs
    notes: list[Note] = field(default_factory=list)
    refusal: str = ""  # why it does not fit, and what would
    revision: str | None = None  # the commit, of a model from the hub
    architecture: str = ""  # the config's `model_type`
    files: str = ""  # the fingerprint of the model's files, once they are at hand
    thinking: Thinking = field(default_factory=Thinking)  # known once the chat template is at hand
    tokens_per_second: float | None = None  # an estimate for one user, where the cards' speeds are known
    first_token_seconds: float | None = None  # likewise, for a video of `video_seconds`
    video_seconds: float = 0
    longest_context: int = 0  # that fits with the same precision

    @property
    def fingerprint(self) -> str:
        """Differs between two loads whose answers would differ by more than rounding."""
        return hashlib.sha256(f"{self.files or self.model} {self.dtype} {self.quantize}".encode()).hexdigest()[:16]

    @property
    def fits(self) -> bool:
        return not self.refusal and all(share.fits for share in self.shares)

    @property
    def tightest_room(self) -> int:
        """What the fullest card has left after weights and KV cache."""
        used = [share for share in self.shares if share.card.gpu in self.assignment.values()] or self.shares
        return min(share.card.free - share.weights - share.kv_cache for share in used)

    @property
    def offloaded_bytes(self) -> int:
        return sum(part.offloaded.weights for part in self.footprint.parts if part.offloaded)

    @property
    def kernels(self) -> bool:
        """Whether the engine's Triton kernels run."""
        return self.footprint.kernels

    @property
    def on_cpu(self) -> bool:
        return set(self.assignment.values()) == {"cpu"}

    @property
    def commands(self) -> list[str]:
        """The commands that start another program on each machine, if that is to carry the plan out."""
        return []

    @property
    def public_commands(self) -> list[str]:
        """The same without the user's own flags, which may hold a key."""
        return []

    @property
    def device_map(self) -> DeviceMap:
        """The assignment as `from_pretrained` takes it, with a vision tower that is in one place named once."""
        result: DeviceMap = {}
        for part in self.footprint.parts:
            name, place = part.name, self.assignment[part.name]
            while part.is_vision and "." in name and self._only_vision_at(name.rpartition(".")[0], place):
                name = name.rpartition(".")[0]
            result[name] = place
        return result

    def _only_vision_at(self, module: str, place: Place) -> bool:
        inside = (part for part in self.footprint.parts if part.name.startswith(module + "."))
        return all(part.is_vision and self.assignment[part.name] == place for part in inside)

    def summary(self) -> PlanSummary:
        notes = [Note.of(self.refusal), *self.notes] if self.refusal else self.notes
        return PlanSummary(
            fits=self.fits,
            model=self.model,
            dtype=self.dtype,
            quantize=self.quantize,
            attention=self.attention,
            context=self.shape.context,
            chunk=self.shape.chunk,
            max_batch=self.shape.batch,
            graphs=self.graphs,
            kernels=self.kernels,
            tokens_per_second=self.tokens_per_second,
            first_token_seconds=self.first_token_seconds,
            notes=notes,
            device_map=self.device_map,
            cards=[share.summary() for share in self.shares if share.card.gpu != "cpu"],
            host=next((share.summary() for share in self.shares if share.card.gpu == "cpu"), None),
            vision_copies=[{"gpu": s.card.gpu, "bytes": s.vision_copy} for s in self.shares if s.vision_copy],
        )


def tally(
    footprint: Footprint, shape: Shape, assignment: Assignment, cards: list[Card], reserve: int, graphs: int = 0
) -> list[Share]:
    """What an assignment takes on each card. Parts run one after another, so only the largest one's work counts."""
    layers = [part.name for part in footprint.parts if part.role == "layer"]
    shares = []
    for card in cards:
        parts = [part for part in footprint.parts if assignment[part.name] == card.gpu]
        roles = {part.role for part in parts if not part.name.endswith("rotary_emb")}
        numbers = [number for number, name in enumerate(layers) if assignment[name] == card.gpu]
        has_vision = bool(roles & {"vision", "vision_block"})
        holds = [
            Text("vision") if has_vision else "",
            Text("embedding") if "embedding" in roles else "",
            _say_layers(numbers),
            Text("head") if "head" in roles else "",
            Text("draft head") if footprint.draft_head and "norm" in roles else "",
        ]
        share = Share(card, reserve, holds=list(filter(None, holds)) or ([Text("norm")] if parts else []))
        share.layers = numbers
        share.has_vision = has_vision
        share.weights = sum(part.weights for part in parts)
        share.kv_cache = sum(part.cache(shape.context) for part in parts)
        share.states = sum(part.cache(0) for part in parts)
        share.graphs = graphs if any(not part.is_vision for part in parts) else 0
        share.draft_states = sum(part.draft_states(shape) for part in parts)
        share.staging = footprint.staging_memory(shape) if any(part.offloaded for part in parts) else 0
        share.working = share.set_aside + max((part.peak(shape) for part in parts), default=0)
        shares.append(share)
    return shares


def host_share(footprint: Footprint, host: Card, reserve: int) -> Share:
    """What the offloaded experts take of the host."""
    offloaded = [part.offloaded.weights for part in footprint.parts if part.offloaded]
    holds: list[str] = [Text("the experts of {count} layers", count=len(offloaded))]
    return Share(host, reserve, weights=sum(offloaded), holds=holds)


def _runs(numbers: list[int]) -> str:
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    runs = [f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True)]
    return " ".join(runs)


def _say_layers(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return Text("layer {number}", number=numbers[0])
    return Text("layers {numbers}", numbers=_runs(numbers)) if numbers else ""
