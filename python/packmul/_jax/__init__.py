"""JAX above its front: packed tensors as pytrees, and the functions under `jit`."""
