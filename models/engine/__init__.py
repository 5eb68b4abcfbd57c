"""What runs in the worker process, which alone owns the GPUs."""
