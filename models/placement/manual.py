"""Corrects a user's device map, and says what it changed."""

import re
from collections import Counter

from ..errors import UserError
from ..hardware.cards import Place, label
from ..notes import Note
from .footprint import Footprint, Part
from .plan import Assignment, DeviceMap


def correct(written: DeviceMap, footprint: Footprint, places: list[Place]) -> tuple[Assignment, list[Note]]:
    """Every part's place according to a map, and a note for each thing that had to change."""
    for name, place in written.items():
        if place != "cpu" and place not in places:
            named = ", ".join(map(label, places))
            raise UserError(
                "The device map puts '{name}' on GPU {place}, but the named cards are: {named}.",
                name=name,
                place=place,
                named=named,
            )
    current, notes = _translate(written, footprint)
    votes = {part.name: _votes(part, current) for part in footprint.parts}
    missing = [part.name for part in footprint.parts if None in votes[part.name] and _needs_a_place(part)]
    if missing:
        raise UserError("The device map leaves out {names}. Give every module a card.", names=_some(missing))

    assignment: Assignment = {}
    for part in footprint.parts:
        ranked = [place for place, _ in votes[part.name].most_common() if place is not None]
        if ranked:
            assignment[part.name] = ranked[0]
        if len(ranked) > 1:
            notes.append(
                Note(
                    "{name} was cut across cards; it is now whole on {card}.",
                    "map_corrected",
                    name=part.name,
                    card=label(ranked[0]),
                )
            )
    for part in footprint.parts:
        if (leader := _leader(part, footprint)) and assignment.get(part.name) != assignment[leader]:
            home = label(assignment[leader])
            if part.name in assignment and part.tied_to:
                notes.append(
                    Note(
                        "{name} is tied to {leader}, so it moved to {home}.",
                        "map_corrected",
                        name=part.name,
                        leader=leader,
                        home=home,
                    )
                )
            elif part.name in assignment:
                notes.append(
                    Note(
                        "{name} works together with {leader}, so it moved to {home}.",
                        "map_corrected",
                        name=part.name,
                        leader=leader,
                        home=home,
                    )
                )
            assignment[part.name] = assignment[leader]
    embedding = next(part.name for part in footprint.parts if part.role == "embedding" and _needs_a_place(part))
    return {part.name: assignment.get(part.name, assignment[embedding]) for part in footprint.parts}, notes


def _needs_a_place(part: Part) -> bool:
    """`hf_device_map` of older releases, and so many maps, omit rotary tables and tied heads."""
    return not part.tied_to and not part.name.endswith("rotary_emb") and bool(part.tensors)


def _leader(part: Part, footprint: Footprint) -> str | None:
    """What a part cannot be parted from: the model's code joins the small pieces of a vision side directly."""
    if part.role == "vision":
        return next(other.name for other in footprint.parts if other.role == "vision" and _needs_a_place(other))
    return part.tied_to


def _translate(written: DeviceMap, footprint: Footprint) -> tuple[DeviceMap, list[Note]]:
    renames = footprint.renames
    names = [name for part in footprint.parts for name in (part.name, *part.tensors)]
    known = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)} | {""}
    used: dict[str, str] = {}
    result: DeviceMap = {}
    for name, place in written.items():
        options = [(name, "")] + [(new + name[len(old) :], old) for old, new in renames.items() if _within(name, old)]
        current, old = next(((new, old) for new, old in options if new in known), (None, ""))
        if current is None:
            if not _is_weightless(name, known, renames):
                raise UserError("The device map names '{name}', which this model does not have.", name=name)
        elif result.setdefault(current, place) != place:
            raise UserError("The device map names '{name}' twice, on different cards.", name=current)
        elif old:
            used[old] = renames[old]
    changes = ", ".join(f"{old} -> {new}" for old, new in used.items())
    return result, [
        Note("Old module names were translated: {changes}.", "map_corrected", changes=changes)
    ] if used else []


def _is_weightless(name: str, known: set[str], renames: dict[str, str]) -> bool:
    """A piece of a block that holds nothing, which maps made by accelerate list where they cut the block."""
    parent, _, last = name.rpartition(".")
    parents = [parent] + [new + parent[len(old) :] for old, new in renames.items() if _within(parent, old)]
    return bool(re.search(r"act(ivation)?(_fn)?$|dropout|rotary", last)) and any(p in known for p in parents)


def _votes(part: Part, device_map: DeviceMap) -> Counter[Place | None]:
    """How many of a part's bytes the map puts in each place. The most specific name wins."""
    votes: Counter[Place | None] = Counter()
    for tensor, size in (part.tensors or {part.name: 0}).items():
        owners = (tensor.rsplit(".", depth)[0] for depth in range(tensor.count(".") + 1))
        votes[next((device_map[name] for name in owners if name in device_map), device_map.get(""))] += size
    return votes


def _within(name: str, module: str) -> bool:
    return name == module or name.startswith(module + ".")


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" (+{len(names) - 4})" if len(names) > 4 else "")
