"""The dtype in which matrix products and convolutions compute under `Module.autocast`."""

from typing import Any

import jax

# A JAX context, not a Python one, so that a jitted helper inside `forward` is traced for each dtype.
compute_dtype: Any = jax.make_user_context(None)
