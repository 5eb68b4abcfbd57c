"""Finds a model's layers by the names that a checkpoint gives them, which may be an older transformers'."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers.quantizers_utils import should_convert_module

from ..checkpoints.formats import PACKED_SUFFIXES

WRAPPERS = re.compile(r"^(_orig_mod\.|module\.|base_model\.model\.)+|\b_(orig_mod|\w+_wrapped_module)\.")  # of training
ROOT = re.compile(r"((?:model|language_model)\.)*([^.]+)")  # a name's first own word, after those that only nest it
NESTINGS = ("model.", "language_model.model.")  # where releases of transformers have had `model.language_model.`


def is_experts(name: str, tensor: Tensor) -> bool:
    return tensor.dim() == 3 and "experts" in name


def is_within(name: str, modules: Iterable[str]) -> bool:
    """Tells whether a name is, or lies in, any of the modules. Each may be given by only some of its components."""
    return any(f".{module}." in f".{name}." for module in modules)


def _root(name: str) -> str:
    found = ROOT.match(name)
    return found[0] if found else name


class Names:
    def __init__(self, skeleton: Any, renames: dict[str, str], prefix: str = "") -> None:
        """`prefix` is where a checkpoint that holds only the language model goes."""
        self.renames, self.prefixes = renames, ("", prefix, f"{skeleton.base_model_prefix}.")
        self.renamings = [one for one in get_model_conversion_mapping(skeleton) if isinstance(one, WeightRenaming)]
        self.tensors = skeleton.state_dict()
        self.linears = [name for name, module in skeleton.named_modules() if isinstance(module, nn.Linear)]
        self.experts = [*{name.rpartition(".")[0]: 0 for name, one in self.tensors.items() if is_experts(name, one)}]
        self.modules = {name for name, _ in skeleton.named_modules()}

    def _spellings(self, name: str) -> list[str]:
        renamed = [new + name[len(old) :] for old, new in self.renames.items() if f"{name}.".startswith(f"{old}.")]
        converted = rename_source_key(f"{name}.", self.renamings, [])[0].removesuffix(".")
        return [name, *renamed, converted]

    def older(self, name: str) -> list[str]:
        """Lists a module's name, and the others that a config may have for it. Experts were once saved one by one."""
        names = [name, *(old + name[len(new) :] for old, new in self.renames.items() if name.startswith(f"{new}."))]
        if (inner := name.removeprefix("model.language_model.")) != name:
            names += [nesting + inner for nesting in NESTINGS]
        return [*names, *(f"{one}.0.gate_proj" for one in names if name in self.experts)]

    def loadable(self, saved: Iterable[str], text_prefix: str) -> dict[str, str]:
        """Maps each saved name to one by which transformers will find the tensor's place.

        Trainers, and some releases of transformers itself, save a part too deep or too shallow. Such a part goes to
        the one place of its name that nothing else fills.
        """
        unwrapped = {key: WRAPPERS.sub("", key) for key in saved}
        places = {_root(name) for name in self.tensors if name.startswith(text_prefix)}
        examples = {_root(name): name for name in unwrapped.values()}
        found = {root: self._root_found(name, places, text_prefix) for root, name in examples.items()}
        vacant, moves = places - set(found.values()), {}
        for root in (root for root, place in found.items() if not place):
            if len(alike := [place for place in vacant if place.split(".")[-1] == root.split(".")[-1]]) == 1:
                moves[root] = alike[0].removeprefix(text_prefix)
                vacant.remove(alike[0])
        roots = {key: _root(name) for key, name in unwrapped.items()}
        return {key: moves.get(root, root) + unwrapped[key].removeprefix(root) for key, root in roots.items()}

    def _root_found(self, saved: str, places: set[str], text_prefix: str) -> str | None:
        converted = rename_source_key(text_prefix + saved, self.renamings, [])[0]
        return next((root for root in map(_root, (converted, self.prefixes[-1] + converted)) if root in places), None)

    def tensor(self, saved: str) -> str | None:
        """Today's name for a tensor, or None if the model has no such tensor."""
        spellings = [saved] if saved in self.tensors else self._spellings(saved)
        names = (prefix + name for prefix in self.prefixes for name in spellings)
        return next((name for name in names if name in self.tensors), None)

    def module(self, saved: str) -> str | None:
        """Today's name for a module that has a weight."""
        name = self.tensor(f"{saved}.weight")
        return name and name.removesuffix(".weight")

    def any_module(self, saved: str) -> str | None:
        names = (prefix + name for prefix in self.prefixes for name in self._spellings(saved))
        return next((name for name in names if name in self.modules), None)

    def linears_matching(self, skip_list: list[str]) -> list[str]:
        """An entry is a module's name, some components of one, or a regular expression that may begin with "re:"."""
        patterns = [entry.removeprefix("re:") for entry in skip_list if entry.startswith("re:")]
        names = {
            name for entry in skip_list if not entry.startswith("re:") for name in self._spellings(entry.rstrip("."))
        }
        patterns += [name for name in names if not re.fullmatch(r"[\w.]+", name) and not name.startswith("*")]
        return [
            linear
            for linear in (*self.linears, *self.experts)
            if is_within(linear, names) or not all(should_convert_module(name, patterns) for name in self.older(linear))
        ]

    def linears_not_packed(self, saved: list[str], head: str) -> list[str]:
        """The layers that a quantized checkpoint with these tensors holds at full size. A tied head is not in it."""
        packed = {self.module(key.removesuffix(end)) for key in saved for end in PACKED_SUFFIXES if key.endswith(end)}
        plain = {self.module(key.removesuffix(".weight")) for key in saved if key.endswith(".weight")} | {head}
        return [linear for linear in self.linears if linear in plain and linear not in packed]
