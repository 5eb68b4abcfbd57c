"""Speculative decoding: cheap guesses at an answer's next tokens, which the model checks in one pass."""
