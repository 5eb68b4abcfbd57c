"""The one typed configuration behind the flags, the environment and the page's panel."""

import json
import os
import re
import shlex
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from platformdirs import user_data_path
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from . import limits
from .environment import read_variables
from .errors import UserError
from .notes import Note, Text, flag, option_name
from .utils.cache import DAY, KEPT_SECONDS, Cache
from .utils.units import GIB, LONGEST_TIME, MIB, parse_size, parse_time, ungroup

StrPath = str | os.PathLike[str]


def accepts(given: Any, convert: Callable[[Any], Any]) -> BeforeValidator:
    """Lets an option also be given as another type, which editors then show for its keyword."""
    return BeforeValidator(convert, json_schema_input_type=given)


def _read_switch(value: Any) -> Any:
    return ("on" if value else "off") if isinstance(value, bool) else value


def _read_numbers(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, int) else value


Size = Annotated[int, accepts(str, lambda v: parse_size(v) if isinstance(v, str) else v), Field(ge=0)]
Seconds = Annotated[
    float, accepts(str, lambda v: parse_time(v) if isinstance(v, str) else v), Field(ge=0, le=LONGEST_TIME)
]
Location = Annotated[str, accepts(StrPath, lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v)]
SWITCH = accepts(bool, _read_switch)
Count = Annotated[int, BeforeValidator(lambda v: ungroup(v) if isinstance(v, str) else v), Field(le=2**64)]
Dtype = Literal["bfloat16", "float16", "float32"]
Quantize = Literal["none", "8bit", "4bit"]
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = typing.get_args(Effort)
NO_LIMIT = 2**31 - 1  # as `max_new_tokens`: only the context ends the answer
COSTLY = ("max_new_tokens", "max_frames", "fps", "max_pixels")  # the numbers that --lock-settings holds down
CACHE, WATCH = "cache", "watch"  # in the data folder
COMMAND_LINE_ONLY = {"trust_remote_code"}  # no variable may let a checkpoint's code run


def option(default: Any, metavar: str, description: str, **details: Any) -> Any:
    return Field(default, title=metavar, description=description, **details)


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Each layer overrides those before it. A placement and a device map are one choice, and are overridden as one."""
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.get("placement", "manual") != "manual":
            values.pop("device_map", None)
        if layer.get("device_map") is not None:
            values.pop("placement", None)
        values |= layer
    return values


def with_device_map(values: dict[str, Any]) -> dict[str, Any]:
    """Adds the text of the map that `device_map` names, a file or a dict, and the placement that it implies."""
    if (source := values.get("device_map")) is None:
        return values
    if (placement := values.get("placement", "manual")) not in ("manual", "auto"):
        raise UserError(
            "{@device_map} implies {@placement:manual}, not {placement}. Give only one.", placement=placement
        )
    text = json.dumps(source, default=str) if isinstance(source, dict) else _read_map(Path(str(source)))
    return values | {"device_map": text, "placement": "manual"}


def _read_map(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(4 * limits.MAP_CHARACTERS + 8)
    except OSError as error:
        raise UserError("The device map {path} cannot be read: {cause}.", path=path, cause=error.strerror) from None
    return data.decode(json.detect_encoding(data), errors="replace")


def split_host(text: str) -> tuple[str, int | None]:
    """A host as it goes on the wire, and its port if one is given."""
    found = re.fullmatch(r"(?:([\w.-]+)|\[([0-9a-f:.]+)\])(?::(\d{1,5}))?", text.strip().lower())
    if not found or not 0 < int(found[3] or 1) < 2**16:
        raise ValueError(f"'{text}' is not a host such as example.com, 10.0.0.5:5000 or [::1]")
    return found[2] or found[1].encode("idna").decode(), int(found[3]) if found[3] else None


def _reason(problem: Mapping[str, Any]) -> object:
    """Why pydantic refused a value. Its own sentence serves for the mistakes that cannot be made in the page."""
    details = problem.get("ctx", {})
    match problem["type"]:
        case "value_error":
            return details["error"]
        case "int_parsing" | "int_from_float":
            return Text("Input should be a valid integer")
        case "float_parsing" | "finite_number":
            return Text("Input should be a valid number")
        case "greater_than":
            return Text("Input should be greater than {gt:g}", **details)
        case "greater_than_equal":
            return Text("Input should be greater than or equal to {ge:g}", **details)
        case "less_than_equal":
            return Text("Input should be less than or equal to {le:g}", **details)
    return problem["msg"]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Empty text stands for the automatic value, in an option that has one."""
        emptied = {name: None for name, field in cls.model_fields.items() if field.default is None}
        try:
            return cls.model_validate({name: emptied.get(name, v) if v == "" else v for name, v in values.items()})
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                "Bad value for {flag}: {reason}.", flag=option_name(str(problem["loc"][0])), reason=_reason(problem)
            ) from None

    @classmethod
    def from_environment(cls) -> dict[str, Any]:
        """The values of the SHARDCHAT_ variables that are set."""
        fields = {name: field for name, field in cls.model_fields.items() if name not in COMMAND_LINE_ONLY}
        found = read_variables(fields, [name for name, field in fields.items() if field.annotation is bool])
        return {
            name: value.split() if typing.get_origin(fields[name].annotation) is tuple and name != "api_key" else value
            for name, value in found.items()
        }

    def is_given(self, name: str) -> bool:
        """Whether the user set it, even if to the value that is its default."""
        return name in self.model_fields_set

    def replace(self, **changes: Any) -> Self:
        return self.parse({name: getattr(self, name) for name in self.model_fields_set} | changes)

    def without(self, *names: str) -> Self:
        """The same options, with these as if they had never been given."""
        return self.parse({name: getattr(self, name) for name in self.model_fields_set - set(names)})


class Generation(Options):
    """What may differ from one request to the next, without loading anything."""

    system: str = option("", "TEXT", "A system prompt. None is added unless one is given.")
    thinking: Annotated[Literal["off", "on"], SWITCH] = option(
        "off",
        "",
        "Whether the model reasons before it answers, if it can. A Thinking model does so in a chat by default.",
    )
    reasoning_effort: Literal["auto", Effort] = option(
        "auto",
        "",
        "How long a model that has levels, as Qwen3.8 does, reasons when it thinks. auto is the model's own level.",
        exclude_if=lambda level: level == "auto",  # the keys of stored answers are made of the other options alone
    )
    temperature: float = option(0.0, "T", "0 is greedy. A model that thinks has its own default.", ge=0, le=2)
    top_p: float = option(1.0, "P", "Sample from the likeliest tokens that add up to P.", gt=0, le=1)
    top_k: int = option(50, "K", "Sample from the K likeliest tokens; 0 is all of them.", ge=0)
    min_p: float = option(
        0.0,
        "P",
        "Sample from the tokens that are at least P times as likely as the likeliest.",
        ge=0,
        le=1,
        exclude_if=lambda share: not share,  # as for the effort
    )
    repetition_penalty: float | None = option(None, "X", "Default: the model's own.", gt=0, le=10)
    presence_penalty: float = option(0.0, "X", "Lowers the score of each token that the answer has.", ge=-2, le=2)
    frequency_penalty: float = option(0.0, "X", "Lowers a token's score each time that the answer has it.", ge=-2, le=2)
    seed: Count | None = option(None, "N", "Makes sampling repeatable.")
    max_new_tokens: Count = option(1024, "N", "The longest answer, in tokens. 32,768 for a model that thinks.", ge=1)
    max_frames: Count | None = option(
        None, "N", "At most N frames of a video. Default: what the context holds; 8 on a CPU.", ge=1
    )
    fps: float | None = option(None, "X", "At most X frames for each second of video. Default: the model's.", gt=0)
    max_pixels: Count | None = option(
        None, "N", "At most N pixels in a picture or frame. Default: set by the plan; 262,144 on a CPU.", ge=1024
    )
    sampling: Literal["auto", "even", "question"] = option(
        "auto",
        "",
        "Where even frames would leave long gaps, auto spends them where the picture changes, "
        "and question on the moments nearest to the question.",
    )
    speech: Annotated[Literal["auto", "on", "subtitles", "off"], SWITCH] = option(
        "auto",
        "",
        "A video's words. auto uses subtitles if there are any, else listens in a scan or where it is quick.",
    )

    def within(self, ceiling: "Generation") -> Self:
        """Lowers each setting that costs time to the ceiling's."""
        tops = {name: top for name in COSTLY if (top := getattr(ceiling, name))}
        capped: dict[str, Any] = {name: min(getattr(self, name) or top, top) for name, top in tops.items()}
        capped["speech"] = min(self.speech, ceiling.speech, key=("off", "subtitles", "auto", "on").index)
        capped["sampling"] = min(self.sampling, ceiling.sampling, key=("even", "auto", "question").index)
        return self.replace(**{name: value for name, value in capped.items() if value != getattr(self, name)})

    def say_lowered(self, asked: Mapping[str, Any]) -> list[Note]:
        """Names each value that was `asked` for and that these options, which `within` gave, do not have."""
        return [
            Note(
                "This server limits {option} to {limit}.",
                "over_limit",
                option=option_name(name),
                limit=getattr(self, name),
            )
            for name, value in asked.items()
            if value is not None and value != getattr(self, name)
        ]


class Settings(Generation):
    """Which model runs, where, and within what limits."""

    model: Location | None = option(
        None,
        "ID",
        "A hub id or a folder, of a model or a LoRA adapter. Default: Qwen2-VL-7B-Instruct if it fits unquantized "
        "or in 8-bit, else the 2B; without a GPU, SmolVLM2-256M-Video-Instruct.",
    )
    revision: str | None = option(
        None, "REV", "The branch, tag or commit of a model on the hub. Default: its main branch."
    )
    base_model: Location | None = option(
        None, "ID", "For an adapter whose base has moved, or a checkpoint that lacks its tokenizer and processor."
    )
    language_model: Location | None = option(None, "ID", "The language model for a checkpoint that holds only vision.")
    speech_model: Location | None = option(None, "ID", "A Whisper checkpoint. Default: one that suits the hardware.")
    index_model: Location = option(
        "google/siglip2-base-patch16-224", "ID", "An image-text embedding model, for searches. It runs on the CPU."
    )
    model_dir: Location | None = option(
        None, "FOLDER", "A folder of models. The page lists them, and --model takes their names."
    )
    gpus: Annotated[str, accepts(int | Sequence[int], _read_numbers)] = option(
        "all", "LIST", "all, cpu, or numbers as nvidia-smi shows them: 0,1,2,3."
    )
    placement: Literal["auto", "balanced", "fewest", "single", "manual", "accelerate"] = option(
        "auto",
        "",
        "The fastest cards first, every named card, as few as fit, one, your own map, or stock device_map=auto.",
    )
    device_map: str | None = option(None, "FILE", "A map as JSON or a Python dict; implies --placement manual.")
    quantize: Literal["auto", Quantize] = option("auto", "", "auto is the least quantization that fits.")
    offload: Literal["none", "experts"] = option(
        "none", "", "experts keeps in host memory those of a mixture's experts that the cards cannot hold."
    )
    dtype: Literal["auto", Dtype] = option("auto", "", "auto is bfloat16 where the hardware has it natively.")
    attention: Literal["auto", "flash", "sdpa"] = option("auto", "", "auto is flash-attn where it works, else SDPA.")
    context: Count | None = option(
        None, "N", "Tokens of context; a demand. Default: the model's limit up to 32,768, lowered to what fits.", ge=64
    )
    reserve: Size = option(512 * MIB, "SIZE", "Left untouched on each card.")
    max_memory: Size | None = option(None, "SIZE", "Our largest share of each card.")
    transfer: Literal["auto", "direct", "host"] = option(
        "auto", "", "The route between cards. auto tests direct copies and goes through the host if they corrupt data."
    )
    max_batch: int = option(
        32,
        "N",
        "The most requests in one step. With 1, no answer depends on who else asks, even by rounding.",
        ge=1,
        le=1024,
    )
    graphs: Literal["auto", "off"] = option("auto", "", "auto replays each step from CUDA graphs, if they pass a test.")
    kernels: Literal["auto", "off"] = option(
        "auto", "", "auto uses ShardChat's Triton kernels on cards, and its fast path on a CPU, if they pass a test."
    )
    draft: Location = option(
        "auto",
        "MODEL",
        "What guesses tokens for the model to check, which changes no answer. auto is the checkpoint's own draft head, "
        "and else lookup in the conversation. Also off, or a smaller model's hub id or folder.",
    )
    backend: str = option("local", "KIND", "local, vllm, or the URL of an OpenAI-compatible server.")
    backend_key: str | None = option(None, "KEY", "The API key of the server that --backend names.")
    vllm: Location | None = option(None, "PATH", "The vllm program, or its environment. Default: the one on the PATH.")
    vllm_args: str = option("", "TEXT", "More flags for `vllm serve`, written as --vllm-args='--enforce-eager'.")
    nodes: int = option(1, "N", "For `plan --backend vllm`: so many machines, each with these cards.", ge=1, le=64)
    master_addr: str = option("FIRST_MACHINE", "ADDRESS", "With --nodes: where the others reach the first machine.")
    video_reader: Literal["pyav", "decord"] = option("pyav", "", "What decodes video.")
    trust_remote_code: bool = option(False, "", "Let a checkpoint's own tokenizer and processor code run.")
    time_limit: Seconds = option(
        600, "SECONDS", "The longest that one request may take, not counting its wait in the queue.", gt=0
    )
    hang_timeout: Seconds = option(
        30,
        "SECONDS",
        "A worker or decoder that is silent this long is killed, and a client that reads nothing is dropped.",
        gt=0,
        le=10**7,
    )
    idle_unload: float | None = option(None, "MINUTES", "Give the cards back after this long without requests.", gt=0)
    max_queue: int = option(32, "N", "The most requests that may wait.", ge=0)
    max_upload: Size = option(
        16 * GIB, "SIZE", "The largest upload. If it is given, also the largest file on the disk."
    )
    max_duration: Seconds = option(12 * 3600, "SECONDS", "The longest video.", gt=0)
    max_attachments: int = option(64, "N", "The most files in one conversation.", ge=0)

    @field_validator("model_dir")
    @classmethod
    def _check_model_dir(cls, text: str | None) -> str | None:
        if text and not os.path.isdir(os.path.expanduser(text)):
            raise ValueError(f"'{text}' is not a folder")
        return text

    @field_validator("gpus")
    @classmethod
    def _check_gpus(cls, text: str) -> str:
        text = re.sub(r"\s*[,，]\s*", ",", text.strip().lower()).strip(",")
        if not re.fullmatch(r"all|cpu|\d+(,\d+)*", text):
            raise ValueError(f"'{text}' is not all, cpu or a list such as 0,1,2,3")
        if len(set(text.split(","))) < len(text.split(",")):
            raise ValueError(f"'{text}' names a card twice")
        return text

    @field_validator("backend")
    @classmethod
    def _check_backend(cls, text: str) -> str:
        if text in ("local", "vllm"):
            return text
        url = urlsplit(text.strip())
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError(f"'{text}' is not local, vllm or a URL such as http://127.0.0.1:8000/v1")
        if url.username:
            raise ValueError(Text("give the key with {@backend_key}, not in the URL"))
        return url._replace(path=url.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()

    @field_validator("vllm_args")
    @classmethod
    def _check_vllm_args(cls, text: str) -> str:
        shlex.split(text)
        return text

    def check_one_machine(self, planning: bool = False) -> None:
        if self.nodes > 1 and not (planning and self.backend == "vllm"):
            raise UserError("{@nodes} belongs to `plan --backend vllm`, which prints a command for each machine.")

    @property
    def is_remote(self) -> bool:
        return self.backend not in ("local", "vllm")

    @property
    def draft_model(self) -> str | None:
        """The smaller model that --draft names, if it names one."""
        return None if self.draft in ("auto", "off", "") else self.draft

    @property
    def given_max_batch(self) -> int | None:
        """The default suits our own engine, and would hold another server back."""
        return self.max_batch if self.is_given("max_batch") else None

    @property
    def vllm_program(self) -> str:
        named = Path(self.vllm or "vllm").expanduser()
        return str(named / "bin/vllm" if self.vllm and named.is_dir() else named)

    def as_flags(self, names: Iterable[str]) -> list[str]:
        """Writes these settings as the words of a command line. A device map is taken to lie in device_map.json."""
        words = []
        for name in names:
            value = getattr(self, name)
            if Settings.model_fields[name].title == "SIZE" and value is not None:
                value = f"{value >> 20}MiB" if value % MIB == 0 else f"{value}B"
            text = "device_map.json" if name == "device_map" else "" if value is None else str(value)
            if value is True:
                words.append(flag(name))
            elif text.startswith("-"):
                words.append(f"{flag(name)}={text}")
            else:
                words += [flag(name), text]
        return words

    def loads_like(self, other: "Settings") -> bool:
        """Whether going from one to the other needs no loading. The plan follows `max_pixels`."""
        free = set(Generation.model_fields) - {"max_pixels"}
        return self.model_dump(exclude=free) == other.model_dump(exclude=free)

    @property
    def generation(self) -> Generation:
        return Generation(**{name: getattr(self, name) for name in Generation.model_fields if self.is_given(name)})


SET_AT_LOADING = Settings.model_fields.keys() - Generation.model_fields.keys()


OF_ONE_MODEL = ("revision", "base_model", "language_model", "draft")  # settings that mean nothing to another model
OF_THE_SERVER = ("speech_model", "index_model", "video_reader", "max_upload", "max_duration", "max_attachments")


class ExtraModel(BaseModel):
    """A model that is on offer besides --model."""

    model_config = ConfigDict(frozen=True)

    model: str = Field(min_length=1)
    flags: dict[str, Any] = {}  # its own, from a table in the file of --config

    @model_validator(mode="before")
    @classmethod
    def _read_a_name(cls, given: Any) -> Any:
        return {"model": given.strip()} if isinstance(given, str) else given

    def settings(self, shared: Settings) -> Settings:
        """Gives the server's settings, without those that are about its --model, and with this one's own."""
        if of_the_server := [name for name in OF_THE_SERVER if name in self.flags]:
            raise UserError(
                "{flag} is the whole server's, so {model} cannot have its own.",
                flag=flag(of_the_server[0]),
                model=self.model,
            )
        dropped = [name for name in OF_ONE_MODEL if name != "draft" or shared.draft_model]
        if shared.placement == "manual":
            dropped += ["placement", "device_map"]
        if "backend" in self.flags:  # a key must not go to another server
            dropped.append("backend_key")
        return shared.without(*dropped).replace(**with_device_map(self.flags), model=self.model)


class Scenario(Options):
    """What a plan assumes, besides the cards."""

    host_memory: Size | None = option(
        None, "SIZE", "With --cards: the host memory that is free. Default: this machine's."
    )
    video: Seconds = option(
        240, "LENGTH", "The 1080p video for which the first token is estimated, such as 4:00.", gt=0
    )


class Serving(Options):
    """Where the server listens, and who may do what."""

    host: str = option("127.0.0.1", "ADDRESS", "The address to listen on.")
    port: int = option(7860, "N", "The port of the page and the API.", ge=0, le=65535)
    data_dir: Path = option(
        user_data_path("shardchat"),
        "FOLDER",
        "Conversations, uploads, settings, transcripts and finished parts of scans. Default: your user data folder.",
    )
    extra_model: tuple[ExtraModel, ...] = option(
        (), "ID", "Another model that a request or a conversation may name. It loads when asked for. Repeat for more."
    )
    media_dir: tuple[Path, ...] = option(
        (),
        "FOLDER",
        "Let the page pick files under this folder, and the API name them as file:// URLs. Repeat for more.",
    )
    media_host: tuple[str, ...] = option(
        (), "HOST", "Let the API fetch media from this host, or from this HOST:PORT alone. Repeat for more."
    )
    auth: tuple[str, ...] = option((), "USER:PASSWORD", "Close the page and the API to others. Repeat for more users.")
    api_key: tuple[Annotated[str, Field(min_length=1)], ...] = option(
        (), "KEY", "Close the page and the API to anyone without this key. Repeat for more; the variable holds one."
    )
    operator: tuple[str, ...] = option(
        (), "USER", "This account or user of --auth is an operator. Repeat for more. Default: the first account."
    )
    viewer: tuple[str, ...] = option(
        (), "USER", "This user may see every camera that the server watches, as operators may. Repeat for more."
    )
    lock_settings: bool = option(False, "", "Nobody may change the model, or exceed the configured generation limits.")
    no_history: bool = option(False, "", "Store no conversations or settings on the server.")
    keep_days: float | None = option(
        None, "DAYS", "Remove a conversation and its files this long after its last change. Default: never.", gt=0
    )
    prefetch: Literal["auto", "off"] = option(
        "auto", "", "auto has the model read the files in the page's message box while the question is typed."
    )
    stop_timeout: Seconds = option(25, "SECONDS", "After SIGTERM, how long running answers may go on.")
    share: bool = option(False, "", "Also serve through a public gradio.live link.")
    root_path: str = option("", "PATH", "The path, or full URL, under which a reverse proxy serves the page.")
    log_level: Literal["debug", "info", "warning", "error"] = option("info", "", "The least that the server logs.")
    verbose: bool = option(False, "", "Also print the routine notes, such as how many frames the model was shown.")

    @field_validator("auth")
    @classmethod
    def _check_auth(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"[^:]+:.+", pair) for pair in pairs):
            raise ValueError("write it as USER:PASSWORD")
        return pairs

    @field_validator("media_host")
    @classmethod
    def _check_media_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            split_host(host)
        return hosts

    @field_validator("api_key", mode="before")
    @classmethod
    def _read_one_key(cls, value: Any) -> Any:
        """The variable's text is one key, even if it has spaces."""
        return (value,) if isinstance(value, str) else value

    def open_cache(self) -> Cache:
        """Nothing in it outlasts --keep-days."""
        folder = None if self.no_history else self.data_dir.expanduser().absolute() / CACHE
        return Cache(folder, min(KEPT_SECONDS, (self.keep_days or KEPT_SECONDS) * DAY))

    @field_validator("root_path")
    @classmethod
    def _check_root_path(cls, path: str) -> str:
        return (path if "://" in path else "/" + path.lstrip("/")).rstrip("/")
