"""The engine for a model without a family, which stock `generate` answers."""
