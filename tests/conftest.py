"""Every test runs on four CPU devices, where an implicit rank promotion is an error."""

import jax

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
