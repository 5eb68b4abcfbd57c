"""The index's opinion of whether a thing is in a frame, for a model that leans towards yes or cannot judge.

An embedding's own score cannot tell absence, so the thing is compared with rival descriptions of the same frame. It
must stand out from most of them. And it must hold its own against those of its kind: a pear stands out on a picture
of an apple, but the apple leads.
"""

import enum
import re

import numpy as np

from .index import Index
from .vectors import Array, Moments

PEOPLE = "a person, a face, a hand, a crowd"
ANIMALS = "a dog, a cat, a bird, a horse, a cow, a sheep, a fish, an insect, a fox, a deer, a squirrel"
VEHICLES = "a car, a truck, a bus, a motorcycle, a bicycle, a train, a boat, an airplane"
FRUIT = "an apple, a banana, an orange, a lemon, grapes, a strawberry, a melon"
VEGETABLES = (
    "a tomato, a bell pepper, broccoli, a cauliflower, a cabbage, a carrot, a potato, a cucumber, an onion, a mushroom"
)
FOOD = f"{FRUIT}, {VEGETABLES}, bread, a cake, meat, an egg"
FURNITURE, PLANTS = "a chair, a table, a sofa, a bed, a shelf", "a tree, a flower, grass"
KINDS = (
    PEOPLE,
    ANIMALS,
    VEHICLES,
    FOOD,
    "a bottle, a cup, a plate, a knife, a can",
    "a cardboard box, a bag, a book, a sheet of paper",
    "a phone, a laptop, a screen, a clock, a lamp",
    FURNITURE,
    "a ball, a toy, a tool, a machine, an umbrella, shoes, a hat",
    PLANTS,
    "fire, smoke, snow",
)
# A general word fits a picture less well than the exact one does. So what it covers speaks for it, and is no rival.
COVERED_BY = {
    r"\b(people|someone|somebody|anyone|humans?|intruders?|pedestrians?)\b|^(一个|有|行)?人$": "a person",
    r"\b(animals?|pets?|wildlife)\b|动物|宠物": ANIMALS,
    r"\b(vehicles?|traffic)\b|车辆|交通工具": VEHICLES,
    r"\bfruits?\b|水果": FRUIT,
    r"\b(vegetables?|veg)\b|蔬菜": VEGETABLES,
    r"\b(food|produce|groceries)\b|食物|食品": FOOD,
    r"\b(drinks?|containers?)\b|饮料|容器": "a bottle, a cup, a can",
    r"\b(parcels?|packages?)\b|包裹|快递": "a cardboard box, a bag",
    r"\bfurniture\b|家具": FURNITURE,
    r"\bplants?\b|植物": PLANTS,
}
# These go with anything, so none of them rules a thing out.
SURROUNDINGS = (
    "a door, a window, a fence, a building, a road sign, water, the sky, an empty room, an empty road, a wall, "
    "a floor, a parking lot, a kitchen, an office, a shop, a warehouse, a garden, a field, a blurry picture"
)
NOTHING_TO_SEE = ("a dark picture", "a plain background")
RIVALS = (
    *((text, kind) for kind, texts in enumerate(KINDS) for text in texts.split(", ")),
    *((text, -1) for text in (*SURROUNDINGS.split(", "), *NOTHING_TO_SEE)),
)
SAME_MEANING = 0.97  # as the similarity of two texts
TRANSLATION = 0.55  # the same across languages, once what all the rivals have in common is taken away
STANDS_OUT, SHOWS = 2.0, 1.5  # standard deviations above the rivals' mean: in plain view, and half out of the picture
LEVEL, BESIDE = 1.0, 4.0  # logits by which one of its kind may lead: if they are alike, and if both are in view
UNAIDED = 3.0  # logits by which any rival may lead, where no model has seen the thing too


class Support(enum.IntEnum):
    NONE = 0
    PARTLY = 1  # enough to lengthen a match, but not to make one
    FULL = 2


def as_caption(text: str) -> str:
    """As the model was trained on. The English words help a query in another language too."""
    return f"a photo of {text.rstrip('.。')}"


class Opinion:
    def __init__(self, index: Index, thing: str, is_unaided: bool = False) -> None:
        """An opinion that `is_unaided` stands in for a model's verdict, so it asks for more."""
        self._is_unaided = is_unaided
        self.index, [self._query] = index, index.embed([as_caption(thing)])
        rivals = index.embed_known([as_caption(text) for text, _ in RIVALS])
        likeness, kinds = rivals.similarities(self._query), np.array([kind for _, kind in RIVALS])
        self._rivals = rivals.codes * rivals.scales[:, None]
        words = {word.removesuffix("s") for word in re.findall(r"\w+", thing.lower())}
        is_named = np.array([text.split()[-1].removesuffix("s") in words for text, _ in RIVALS])
        covered = {
            text for word, texts in COVERED_BY.items() if re.search(word, thing, re.I) for text in texts.split(", ")
        }
        self._is_covered = np.array([text in covered for text, _ in RIVALS])
        if is_unaided:
            self._is_covered |= self._is_translation()
        self._is_other = (likeness < SAME_MEANING) & ~is_named & ~self._is_covered
        kind = kinds[(likeness + self._is_covered).argmax()]
        self._is_of_its_kind = self._is_other & (kinds == kind) & (kinds >= 0)
        self._level = BESIDE if kind == KINDS.index(PEOPLE) else LEVEL  # most words for a person are true of many

    def _is_translation(self) -> Array:
        """Marks the one rival, if any, that is the thing's name in English."""
        centred = np.vstack([self._rivals, self._query]) - self._rivals.mean(0)
        centred /= np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-9)
        likeness = centred[:-1] @ centred[-1]
        return np.asarray(likeness >= max(likeness.max(), TRANSLATION))

    def of(self, moments: Moments) -> Array:
        """A `Support` for each. Where the index makes out nothing, it does not gainsay the model."""
        own, rivals = moments.similarities(self._query), moments.similarities(self._rivals)
        own, others = np.maximum(own, rivals[:, self._is_covered].max(1, initial=-1.0)), rivals[:, self._is_other]
        height = (own - others.mean(1)) / others.std(1).clip(1e-9)
        lead = (rivals[:, self._is_of_its_kind].max(1, initial=-1.0) - own) * self.index.scale
        support = ((height >= SHOWS) & (lead <= BESIDE)).astype(int) + ((height >= STANDS_OUT) & (lead <= self._level))
        if self._is_unaided:
            return np.where((others.max(1) - own) * self.index.scale <= UNAIDED, support, Support.NONE)
        return np.where(rivals.argmax(1) >= len(RIVALS) - len(NOTHING_TO_SEE), Support.FULL, support)
