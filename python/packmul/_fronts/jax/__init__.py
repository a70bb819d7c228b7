"""The front for JAX's traced arrays: calls of the C++ library through XLA's FFI."""
