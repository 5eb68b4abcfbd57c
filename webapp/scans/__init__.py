"""The scans that run in conversations."""
