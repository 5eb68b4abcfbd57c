"""What goes to a backend, and what comes back."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from . import limits
from .errors import UserError
from .notes import Note, Text
from .results import Reply, TokenLogprob, ToolCall
from .selection import Selection
from .settings import Generation
from .utils.fair_queue import QueueKey

Role = Literal["system", "user", "assistant", "tool"]
Stage = Literal[
    "start",
    "absent",
    "turn",
    "download",
    "load",
    "kernels",
    "capture",
    "queue",
    "whisper",
    "listen",
    "change",
    "index_model",
    "index",
    "decode",
    "encode",
    "prompt",
]
Schema = dict[str, Any]  # JSON Schema
Attached = TypeVar("Attached")
Converted = TypeVar("Converted")
LOW_PRIORITY_HEADER = "x-shardchat-bulk"  # tells another ShardChat that a request is `low_priority`
STAGES = {
    "start": Text("Preparing to load the model"),
    "absent": Text("Waiting for a model, since none could be loaded"),
    "turn": Text("Waiting for another model to make room"),
    "download": Text("Downloading the model"),
    "load": Text("Loading the model"),
    "kernels": Text("Compiling and testing the kernels"),
    "capture": Text("Capturing CUDA graphs"),
    "whisper": Text("Downloading the speech model"),
    "listen": Text("Listening to the sound"),
    "change": Text("Looking for change"),
    "index_model": Text("Loading the index model"),
    "index": Text("Indexing"),
    "decode": Text("Decoding the files"),
    "encode": Text("Encoding the frames"),
    "prompt": Text("Reading the prompt"),
}


@dataclass(frozen=True)
class Frame:
    """A picture that stands for one moment of a video."""

    path: Path
    time: float


@dataclass(frozen=True)
class Sampling:
    """What is asked of one attachment's frames and size. It goes before the request's own bounds."""

    fps: float | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None  # of all a video's frames
    size: tuple[int, int] | None = None
    is_even: bool = False  # a number of frames was named, which are then evenly spaced


@dataclass(frozen=True)
class Scores:
    """Ranks a file's frames or pages, for when the model cannot be shown enough of them."""

    events: tuple[tuple[float, ...], ...] = ()  # for each, the times at which the picture changes
    departures: tuple[int, ...] = ()  # the events that only put a part of the scene back as it was earlier
    nearest: tuple[float, ...] = ()  # the times that are nearest to the question, the best first
    pages: tuple[int, ...] = ()  # the same for a document


@dataclass(frozen=True)
class Attachment:
    """A picture, a video or a PDF; the content decides which."""

    path: Path
    name: str
    selection: Selection = field(default_factory=Selection)
    frames: tuple[Frame, ...] = ()  # a video that is given as pictures, in order. `path` is then the first one's
    sampling: Sampling = Sampling()
    frame_rate: float | None = field(default=None, kw_only=True)  # of `frames`, if it was given
    caption: str = ""  # what the model reads before it
    cues: tuple["Cue", ...] = ()  # a video's words, of which the model reads as many after it as fit
    scores: Scores | None = None
    is_optional: bool = False  # nobody attached it, so the request goes on without it if it cannot be shown

    def select(self, **changes: Any) -> "Attachment":
        """Gives a copy with some fields of the selection changed."""
        return replace(self, selection=replace(self.selection, **changes))


@dataclass(frozen=True)
class Cue:
    """Words that are spoken in a video."""

    start: float
    end: float
    text: str


@dataclass
class Transcript:
    cues: list[Cue] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)  # such as that there was sound which nobody listened to


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. Unless it is `strict`, its schema may have keywords that are not enforced."""

    name: str
    description: str
    parameters: Schema
    strict: bool = False

    def to_json(self) -> dict[str, Any]:
        described = {"description": self.description} if self.description else {}
        return {"type": "function", "function": {"name": self.name, **described, "parameters": self.parameters}}


@dataclass(frozen=True)
class Message(Generic[Attached]):
    """A file among its parts is an Attachment when asked, a Media once opened, and a View once fitted to a model."""

    role: Role
    parts: tuple[str | Attached, ...]
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # of the call whose result this is
    reasoning: str = ""  # what the assistant thought first, which some templates show again within a tool loop
    unread: tuple[str, ...] = ()  # the names of the fields that came with it and are not used

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def attachments(self) -> list[Attached]:
        return [part for part in self.parts if not isinstance(part, str)]

    def convert(self, change: Callable[[Attached], Iterable[str | Converted]]) -> "Message[Converted]":
        """Replaces each attachment by what `change` makes of it: nothing, one thing, or several."""
        parts: list[str | Converted] = []
        for part in self.parts:
            parts += [part] if isinstance(part, str) else change(part)
        return Message(self.role, tuple(parts), self.tool_calls, self.tool_call_id, self.reasoning, self.unread)

    def with_attachments(self, files: Iterable[Converted]) -> "Message[Converted]":
        pending = iter(files)
        return self.convert(lambda _: [next(pending)])


def question(prompt: str, files: list[Attachment]) -> Message[Attachment]:
    if not files and not prompt.strip():
        raise UserError("The prompt is empty. Ask something, or attach a file.")
    return Message("user", (*files, prompt))


@dataclass(frozen=True)
class Sender:
    """Who a request is from, on a server with several users."""

    name: str = ""  # as the log and the operators see it
    user: str = ""  # requests with the same one share a place in the fair queue, and their caches
    request_id: str = ""
    scope: str = ""  # the conversation or the scan with which all that is cached for the request is deleted
    credential: str = ""  # tells which of an account's keys or passwords it came with
    draft: str = ""  # marks a prefetch. It is a scope too, so what is cached for it can be deleted by itself

    def is_among(self, scopes: Container[str]) -> bool:
        return self.scope in scopes or self.user in scopes or (bool(self.draft) and self.draft in scopes)


# Takes some of a request's files by their indices, and gives each as a Media with its scores. It may take minutes.
Scorer = Callable[[dict[int, Attachment]], list[Any]]


@dataclass(frozen=True)
class Request:
    messages: tuple[Message[Attachment], ...]
    generation: Generation = field(default_factory=Generation)
    stop: tuple[str, ...] = ()
    logprobs: int | None = None  # report each token's probability, and so many of the likeliest tokens in its place
    low_priority: bool = False  # one of a task's many, whose text nobody watches as it comes
    transcribed: bool = False  # whether its videos' captions and words are in its messages, as from another ShardChat
    schema: Schema | None = None  # the answer is JSON that is valid for it
    prefix: str = ""  # how the answer begins
    prediction: str = ""  # a text that the answer is expected to resemble. It only makes the answer come sooner
    echo: bool = True  # whether the answer's text includes the prefix
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "required"] = "auto"
    required_tool: str = ""  # the one that must be called, if it is named
    parallel_tool_calls: bool = True
    sender: Sender = field(default=Sender(), compare=False)
    scorer: Scorer | None = field(default=None, compare=False)  # without it, frames are even and pages the first
    notes: tuple[Note, ...] = field(default=(), compare=False)  # on how it was read, for its reply
    cache_salt: str = ""  # parts the caches of a sender that asks on behalf of several users
    # A chunk of the prompt ends where the last text begins, as a prefetch does, so that having had one changes nothing.
    pauses_at_question: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if self.prefix and (self.schema is not None or self.tool_choice == "required"):
            raise UserError("An answer cannot both begin with a prefix and follow a schema or call a tool. Give one.")
        if self.stop and self.schema is not None:
            raise UserError("A stop string could cut the JSON short, so `stop` cannot go with a schema.")
        if len(self.prefix) > limits.PREFIX_CHARACTERS:
            raise UserError(
                "The prefix is {count} characters long, and the limit is {limit}.",
                count=len(self.prefix),
                limit=limits.PREFIX_CHARACTERS,
            )

    @property
    def queue_key(self) -> QueueKey:
        return QueueKey(self.sender.user, self.low_priority)

    @property
    def is_prefetch(self) -> bool:
        """A prefetch is read up to its last text, which stands for a question yet to be typed, and is not answered."""
        return bool(self.sender.draft)

    @property
    def cache_owner(self) -> str:
        """Nothing that is cached for a request serves one with another owner."""
        return f"{self.sender.user}\n{self.cache_salt}" if self.cache_salt else self.sender.user

    @property
    def only_callable(self) -> Tool | None:
        """The tool that must be called, if the request leaves no other choice."""
        tools = [tool for tool in self.tools if self.required_tool in ("", tool.name)]
        return tools[0] if self.tool_choice == "required" and len(tools) == 1 else None

    @property
    def has_tool_history(self) -> bool:
        return any(message.tool_calls or message.tool_call_id for message in self.messages)

    @property
    def prefix_words(self) -> str:
        """What the model is given of the prefix. A space belongs to the next word's token, so it is left to that."""
        return self.prefix.rstrip(" ")

    @property
    def attachments(self) -> list[Attachment]:
        return [attachment for message in self.messages for attachment in message.attachments]

    def with_system(self) -> list[Message[Attachment]]:
        """The messages, led by the configured system prompt unless they bring their own."""
        if self.generation.system and self.messages[0].role != "system":
            return [Message("system", (self.generation.system,)), *self.messages]
        return list(self.messages)

    def with_one_system(self, role: Role = "system") -> "Request":
        """Moves the text of all system messages to the start: into one such message, or into the user's first."""
        messages = self.with_system()
        if not (texts := ["\n".join(map(str, one.parts)) for one in messages if one.role == "system"]):
            return self
        first, rest = Message[Attachment](role, ("\n\n".join(texts),)), [m for m in messages if m.role != "system"]
        if rest and rest[0].role == role:
            first = replace(first, parts=(first.text + "\n", *rest.pop(0).parts))
        return replace(self, messages=(first, *rest), generation=self.generation.replace(system=""))

    @property
    def forbids_thinking(self) -> bool:
        """Whether even a model without a switch must answer at once. In a chat, such a model thinks by default."""
        if self.generation.thinking == "on":
            return bool(self.prefix)
        return self.generation.is_given("thinking") or self.low_priority or self.schema is not None or bool(self.prefix)


@dataclass(frozen=True)
class Progress:
    """How far a long step is. In the queue, `done` is the request's place, from 1."""

    stage: Stage
    done: int = 0
    total: int = 0

    @property
    def text(self) -> Text:
        if self.stage == "queue":
            return Text("Waiting in the queue, at place {place}", place=self.done)
        if self.total:
            return Text("{stage}: {percent}%", stage=STAGES[self.stage], percent=100 * self.done // self.total)
        return STAGES[self.stage]


@dataclass(frozen=True)
class Delta:
    text: str
    is_reasoning: bool = False
    logprobs: tuple[TokenLogprob, ...] = ()  # of the answer's tokens since the last Delta
    tool_call: ToolCall | None = None  # with the next piece of its arguments. All pieces of a call have the same id
    retracts: bool = False  # whether the answer so far has turned out to be reasoning, which this gives again


# Any number of Progress and Delta, then exactly one Reply or UserError.
Event = Progress | Delta | Reply | UserError
Submit = Callable[[Request, Callable[[Event], None]], Callable[[], None]]  # it returns what cancels the request
