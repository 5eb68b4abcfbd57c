"""A model that writes a known answer, for counting the passes that drafts save."""

import random

from models.engine.drafts.length import Speculation


def steps_for(answer, drafters, costs, prompt=(1, 2, 3)):
    """The passes of a model that writes this answer, and their time in plain steps."""
    speculation, tokens, passes, time = Speculation(drafters, costs), [*prompt, answer[0]], 0, 0.0
    while (written := len(tokens) - len(prompt)) < len(answer):
        draft = speculation.next_draft(tokens, 7)
        guesses = draft.tokens if draft else []
        right = next(
            (n for n, pair in enumerate(zip(guesses, answer[written:], strict=False)) if len({*pair}) > 1), len(guesses)
        )
        tokens += answer[written : written + right + 1]
        passes += 1
        time += 1 + (costs.per_draft + costs.per_token * len(guesses) if guesses else 0)
    return passes, time + sum(one.cost * getattr(one, "drafted", 0) for one in drafters)


ANSWER = random.Random(1).sample(range(100, 10_000), 300)
