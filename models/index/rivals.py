"""Whether the index sees a thing in a frame, for a model that is weakly calibrated or cannot judge.

An embedding's own score cannot tell absence, so the thing is compared with rivals on the same frame. A picture of an
apple is like "a pear" too, but the apple leads.

The rivals are the 80 categories of COCO, under their supercategories: Lin et al., "Microsoft COCO: Common Objects in
Context", 2014, cocodataset.org, CC BY 4.0. They are spelled as in torchvision.
"""

import re

import numpy as np

from .index import Index
from .vectors import Array, Moments

COCO = {
    "person": "person",
    "vehicle": "bicycle, car, motorcycle, airplane, bus, train, truck, boat",
    "outdoor": "traffic light, fire hydrant, stop sign, parking meter, bench",
    "animal": "bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe",
    "accessory": "backpack, umbrella, handbag, tie, suitcase",
    "sports": "frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, "
    "tennis racket",
    "kitchen": "bottle, wine glass, cup, fork, knife, spoon, bowl",
    "food": "banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake",
    "furniture": "chair, couch, potted plant, bed, dining table, toilet",
    "electronic": "tv, laptop, mouse, remote, keyboard, cell phone",
    "appliance": "microwave, oven, toaster, sink, refrigerator",
    "indoor": "book, clock, vase, scissors, teddy bear, hair drier, toothbrush",
}
NAMES = [name for names in COCO.values() for name in names.split(", ")]
KINDS = np.array([kind for kind, names in COCO.items() for _ in names.split(", ")])
# A general word fits a picture less well than the exact one does. So what it covers speaks for it, and is no rival.
GENERAL_WORDS = {
    r"\b(people|someone|somebody|anyone|humans?|intruders?|pedestrians?)\b|^(一个|有|行)?人$": COCO["person"],
    r"\b(animals?|pets?|wildlife)\b|动物|宠物": COCO["animal"],
    r"\b(vehicles?|traffic)\b|车辆|交通工具": COCO["vehicle"],
    r"\b(food|produce|groceries)\b|食物|食品": COCO["food"],
    r"\bfurniture\b|家具": COCO["furniture"],
    r"\bfruits?\b|水果": "banana, apple, orange",
    r"\b(vegetables?|veg)\b|蔬菜": "broccoli, carrot",
    r"\b(drinks?|containers?)\b|饮料|容器": "bottle, wine glass, cup, bowl",
}
NOTHING_TO_SEE = ["a dark picture", "a plain background"]
SAME_MEANING = 0.97  # as the similarity of two texts
TRANSLATION = 0.55  # the same across languages, once what all the rivals have in common is taken away
LEAD_OF_ITS_KIND = 1.0  # logits by which a rival may lead the thing, if the two are easily confused
LEAD_OF_ANY = 4.0  # and if they are not, since both may then be in view
STANDS_OUT = 2.0  # standard deviations above the rivals' mean, where no model has seen the thing too


def as_caption(text: str) -> str:
    """Words a text as the model was trained on. The English words help a query in another language too."""
    return f"a photo of {text.rstrip('.。')}"


class Rivals:
    def __init__(self, index: Index, thing: str, is_unaided: bool) -> None:
        """An index that `is_unaided` stands in for a model's verdict, so it asks for more."""
        self._is_unaided = is_unaided
        [self._query] = index.embed([as_caption(thing)])
        self._scale = index.scale
        texts = [f"an {name}" if name[0] in "aeiou" else f"a {name}" for name in NAMES]
        known = index.embed_known([*map(as_caption, texts + NOTHING_TO_SEE)])
        self._rivals, self._nothing = np.split(known.codes * known.scales[:, None], [len(NAMES)])
        general = [names for words, names in GENERAL_WORDS.items() if re.search(words, thing, re.I)]
        self._is_covered = np.isin(NAMES, ", ".join(general).split(", "))
        if is_unaided:
            self._is_covered |= self._is_translation()
        words = {word.removesuffix("s") for word in re.findall(r"\w+", thing.lower())}
        is_named = np.array([name.split()[-1].removesuffix("s") in words for name in NAMES])
        likeness = self._rivals @ self._query
        self._is_rival = (likeness < SAME_MEANING) & ~is_named & ~self._is_covered
        kind = KINDS[(likeness + self._is_covered).argmax()]
        self._allowed_leads = np.where(kind == KINDS, LEAD_OF_ITS_KIND, LEAD_OF_ANY)[self._is_rival]

    def _is_translation(self) -> Array:
        """Marks the one rival, if any, that is the thing's name in English."""
        centred = np.vstack([self._rivals, self._query]) - self._rivals.mean(0)
        centred /= np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-9)
        likeness = centred[:-1] @ centred[-1]
        return np.asarray(likeness >= max(likeness.max(), TRANSLATION))

    def agree(self, moments: Moments) -> Array:
        """Tells for each moment whether the thing holds its own against the rivals."""
        scores = moments.similarities(self._rivals)  # [moments, names]
        own = np.maximum(moments.similarities(self._query), scores[:, self._is_covered].max(1, initial=-1.0))
        rivals = scores[:, self._is_rival]
        holds = ((rivals - own[:, None]) * self._scale <= self._allowed_leads).all(1)
        nothing = moments.similarities(self._nothing).max(1)
        if self._is_unaided:
            stands_out = own - rivals.mean(1) >= STANDS_OUT * rivals.std(1).clip(1e-9)
            return np.asarray(holds & stands_out & (own > nothing))
        return np.asarray(holds | (nothing > scores.max(1)))  # where it makes out nothing, the model's word stands
