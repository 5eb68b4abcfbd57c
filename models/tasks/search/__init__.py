"""Ranks the moments of footage by an index, and has the model confirm the best."""
