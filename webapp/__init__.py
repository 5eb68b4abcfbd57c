"""The Gradio page and the HTTP API. They talk to the manager, never to the engine."""
