"""The dtype in which matrix products and convolutions compute under `Module.autocast`."""

from typing import Any

import jax

# A JAX context, so that a jitted helper inside `forward` is traced once for each dtype.
compute_dtype: Any = jax.make_user_context(None)
