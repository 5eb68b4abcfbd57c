"""From logits to text: sampling, grammars, detokenizing, and the reply."""
