"""Accounts, keys, sessions and usage. The administration commands use it too, so it imports no Gradio."""
