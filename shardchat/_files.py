from ._options import File, attach  # noqa: F401
