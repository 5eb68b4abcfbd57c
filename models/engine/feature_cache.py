"""Keeps the features of finished views in host memory, each for its own user."""

from collections.abc import Container

from ..media.source import View
from ..utils.lru import Lru
from .features import Features
from .sequence import Sequence


class FeatureCache(Lru[Features]):
    def supply(self, sequence: Sequence) -> None:
        """Gives a sequence that has been admitted the features that its KV cache does not cover, or lists them to make.

        A question takes over the features of all its views, so they stay when its prefetch is forgotten.
        """
        computed, sender = sequence.num_computed_tokens, sequence.request.sender
        if computed < sequence.num_cached_tokens:  # a prefetch has lost the cache that it began from
            sequence.drop_features()
        if not sequence.num_output_tokens and not sequence.features:
            sequence.num_cached_tokens = computed
        for view, places in zip(sequence.prompt.views, sequence.places, strict=True):
            features = self.get(sequence.feature_key(view)) or Features(sender=sender)
            if not sequence.request.is_prefetch:
                features.sender = sender
            if places[-1] >= computed and view.key not in sequence.features:
                sequence.features[view.key] = features
                if not features.pieces:
                    sequence.unencoded.append(view)

    def keep(self, sequence: Sequence, view: View) -> None:
        """A prefetch's features may take the place of its own user's alone."""
        features, user = sequence.features[view.key], sequence.request.sender.user
        if not sequence.gives_way or self.make_room(features.bytes, lambda old: old.sender.user == user):
            self.put(sequence.feature_key(view), features, features.bytes)

    def forget(self, scopes: Container[str]) -> None:
        self.discard(lambda features: features.sender.is_among(scopes))
