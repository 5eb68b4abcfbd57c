"""What each kind of server takes beyond OpenAI's protocol, and where it departs from that."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Dialect:
    """The defaults are for a server that is not known."""

    takes_switch: bool = False  # for thinking, as `chat_template_kwargs`
    takes_effort: bool = False  # as `reasoning_effort`, in its place
    takes_prefix: bool = False
    takes_salt: bool = False  # a `cache_salt`, which keeps one user's cache from another
    takes_top_k: bool = False  # and a repetition penalty
    takes_reasoning: bool = False  # in the assistant's earlier messages
    names_a_tool: bool = True  # in `tool_choice`
    cuts_prompts: bool = False  # to its context, without a word
    least_picture_tokens: int = 0  # that it counts when it does so


UNKNOWN = Dialect()
SHARDCHAT = Dialect(takes_switch=True, takes_prefix=True, takes_salt=True, takes_top_k=True, takes_reasoning=True)
VLLM = Dialect(takes_switch=True, takes_prefix=True, takes_salt=True, takes_top_k=True, takes_reasoning=True)
SGLANG = Dialect(takes_switch=True, takes_prefix=True, takes_salt=True, takes_reasoning=True)
LLAMA_CPP = Dialect(takes_switch=True, takes_reasoning=True, names_a_tool=False)
OLLAMA = Dialect(
    takes_effort=True, takes_reasoning=True, names_a_tool=False, cuts_prompts=True, least_picture_tokens=768
)
# As each calls itself in its list of models. Ollama gives a model's publisher there, which is mostly its own library.
BY_OWNER = {"shardchat": SHARDCHAT, "vllm": VLLM, "sglang": SGLANG, "llamacpp": LLAMA_CPP, "library": OLLAMA}
