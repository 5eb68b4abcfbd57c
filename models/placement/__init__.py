"""Which part of a model goes on which card. Arithmetic only: nothing here opens a CUDA context."""
