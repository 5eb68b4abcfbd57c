"""Everything between a conversation and its answer. Nothing here knows of Gradio or of serving HTTP."""

__version__ = "0.1.0"
