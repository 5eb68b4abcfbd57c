"""The step that checks a draft. Its tokens are sampled one after another, just as plain steps would sample them.

So the answer is the one that it would be without a draft, with any seed, penalty, grammar or stop.
"""

from collections.abc import Callable

from ..output.logprobs import Sampled, choose
from ..runner import ModelRunner
from ..sequence import Sequence


def issue_verification(
    runner: ModelRunner, sequence: Sequence, read: Callable[[Sequence, Sampled], None]
) -> Callable[[], list[Sampled]] | None:
    """Gives the cards a step with a draft, if one is worth it, and returns the function that waits for its tokens.

    That function has each accepted token `read`, and returns the token after them.
    """
    speculation = sequence.speculation
    assert speculation
    room = min(sequence.cache.capacity, len(sequence.keys) - 1) - sequence.num_tokens
    if not (draft := speculation.next_draft(sequence.token_ids, min(runner.plan.shape.drafts, room))):
        return None
    logits = runner.logits(runner.verify(sequence, draft.tokens))()

    def check() -> list[Sampled]:
        speculation.count(draft, drafted=len(draft.tokens))
        for row, guess in enumerate([*draft.tokens, None]):
            [sampled] = choose(logits[row : row + 1], [sequence.sampling])()
            if sampled.token != guess:
                break
            speculation.count(draft, accepted=1)
            sequence.append(sampled.token)
            read(sequence, sampled)
            if not sequence.slot:  # that token ended the answer
                break
            runner.accept(sequence, row)
        return [sampled]

    return check
