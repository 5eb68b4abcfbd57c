"""What the API returns: the objects of `ask --json` and `plan --json`, whose keys are also attributes."""

from typing import TYPE_CHECKING, Any, Literal


class Fields(dict[str, Any]):
    """A dict, so that `json.dumps` and a data frame take it as it is."""

    if not TYPE_CHECKING:  # so that a type checker still reports a misspelt field

        def __getattr__(self, name: str) -> Any:
            try:
                return self[name]
            except KeyError:
                raise AttributeError(f"{type(self).__name__} has no field '{name}'") from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self]


class Shown(Fields):
    """What the model was shown of one file."""

    index: int  #: Which of the conversation's files, from 0.
    kind: Literal["image", "video"]
    width: int  #: Of the upright picture that the model's processor got.
    height: int
    timestamps: list[float]  #: Of the frames, in seconds from the clip's first.
    tokens: int
    page: int | None  #: Of a PDF or a TIFF, from 1.


class Video(Fields):
    """The place and the times of day of a video that the model was shown."""

    index: int  #: As in `Shown`.
    file: str
    offset: float  #: Where it starts among its message's videos, in seconds.
    clock: str  #: The time of day of its first frame: "2026-12-25T08:20:00", "08:20:00", or "" if it is not known.
    clock_source: str
    clocks: list[str]  #: The time of day of each of its `Shown.timestamps`.


class Box(Fields):
    """A box or a point that a Qwen model gave, in the upright original's pixels."""

    index: int  #: Which of the conversation's files, from 0.
    label: str
    box: list[int] | None  #: Left, top, right and bottom. None for a point.
    point: list[int] | None
    quad: list[list[int]] | None  #: Four corners, which `box` encloses.
    page: int | None  #: From 1, in a file that has several.
    time: float | None  #: Of a video's frame.


class Spoken(Fields):
    """Words of a video that the model was given."""

    index: int  #: Which of the conversation's files, from 0.
    start: float  #: In seconds from the clip's first frame.
    end: float
    text: str


class Logprob(Fields):
    """One token of an answer, by the model's own distribution, before temperature and penalties."""

    token: str
    logprob: float
    top_logprobs: list["Logprob"]  #: The likeliest tokens in its place, the likeliest first.


class Run(Fields):
    """What made an answer. All but `version` and `time` are keywords, and settings that were changed are added."""

    model: str
    revision: str | None  #: The commit, of a model from the hub.
    dtype: str | None  #: None where another server does not tell, as the next two are.
    quantize: str | None
    context: int | None
    system: str
    temperature: float
    top_p: float
    seed: int  #: The one that was used, also where none was given.
    max_new_tokens: int
    version: str  #: ShardChat's.
    time: str


class Reply(Fields):
    """An answer, with the fields of `ask --json`. Printing it prints the text."""

    text: str
    reasoning: str  #: What the model thought before it answered, or "".
    finish_reason: Literal["stop", "length", "cancelled"]
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  #: Of the prompt's tokens, those that were not computed again.
    notes: list[str]  #: The automatic choices, and whatever the model was not shown.
    media: list[Shown]
    transcript: list[Spoken]  #: From the videos' subtitles, or from Whisper.
    boxes: list[Box]
    first_token_seconds: float
    tokens_per_second: float
    drafted_tokens: int  #: Those that were guessed, and checked by the model.
    accepted_tokens: int  #: Of those, the ones that were right.
    run: Run

    @property
    def videos(self) -> list[Video]:
        """Empty unless a message had several videos, or a time of day is known."""
        return [*map(Video, self.get("videos", []))]

    @property
    def logprobs(self) -> list[Logprob] | None:
        """None unless they were asked for, and the backend gives them."""
        if not (tokens := self.get("logprobs")):
            return None
        return [Logprob(one, top_logprobs=[*map(Logprob, one["top_logprobs"])]) for one in tokens]

    def __str__(self) -> str:
        return self.text


class Share(Fields):
    """One card's part in a plan, in bytes."""

    gpu: int | Literal["cpu"]
    free: int
    bandwidth: float | None  #: In GB/s, if it is known.
    weights: int
    kv_cache: int
    working: int
    reserve: int


class Plan(Fields):
    """Where a model goes, with the fields of `plan --json`."""

    fits: bool  #: If not, the first note says what would.
    model: str
    dtype: str
    quantize: str
    attention: str
    context: int
    tokens_per_second: float | None  #: An estimate for one user, if the cards' speeds are known.
    notes: list[str]
    cards: list[Share]
    host: Share | None  #: For whatever runs on the CPU.
    vision_copies: list[dict[str, int]]

    # For the local backend.
    chunk: int
    max_batch: int
    drafter: dict[str, Any]  #: Only if `draft` names a smaller model: its plan, with these same fields.
    graphs: bool  #: Whether CUDA graphs are planned for.
    kernels: bool  #: Whether the Triton kernels are planned for.
    device_map: dict[str, int | Literal["cpu"]]  #: As `from_pretrained` takes it.

    # For vLLM.
    tensor_parallel: int
    pipeline_parallel: int
    stages: list[int]
    command: str
    commands: list[str]


class Suggestion(Fields):
    """A listed model that fits, as in `plan --suggest --json`."""

    model: str
    parameters: int
    dtype: str
    quantize: str
    context: int
    frames: int  #: About how many frames of a long 720p video the context holds.
    tokens_per_second: float | None  #: An estimate for one user, if the cards' speeds are known.


def as_reply(fields: dict[str, Any]) -> Reply:
    return Reply(
        fields,
        run=Run(fields.get("run") or {}),
        media=[*map(Shown, fields["media"])],
        transcript=[*map(Spoken, fields["transcript"])],
        boxes=[*map(Box, fields.get("boxes", []))],
    )


def as_plan(fields: dict[str, Any]) -> Plan:
    host = fields["host"] and Share(fields["host"])
    return Plan(fields, notes=[*map(str, fields["notes"])], cards=[*map(Share, fields["cards"])], host=host)
