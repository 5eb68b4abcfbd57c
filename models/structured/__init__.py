"""Answers of a given form: JSON for a schema, and tool calls. Nothing here needs a model."""
