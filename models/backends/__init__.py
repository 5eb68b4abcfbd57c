"""Where answers come from. Each backend has the interface in base.py."""
