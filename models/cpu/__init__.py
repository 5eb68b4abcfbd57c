"""Quicker arithmetic on a CPU, which is applied to a loaded model: the engine's, or the index's."""
