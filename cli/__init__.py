"""The command line: flags, and what `ask`, `plan` and `doctor` print."""
