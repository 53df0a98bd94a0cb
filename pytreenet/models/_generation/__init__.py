"""Text generation, for any model that is built on `nn.KVCache`.

Prompts are padded on the right, and each row of a cache has a length of its own. Causal attention
hides the padding from the tokens before it, and new tokens overwrite it. So a model needs no mask.

| file | job |
|---|---|
| `running` | `generate`: its checks, and the order of the compiled calls |
| `loops` | the two compiled loops, which read the prompts and add the new tokens |
| `caches` | finding a model's caches, and carrying their arrays apart from its weights |
| `other_state`, `agreement` | telling that a user's model can be run from its caches |
| `sampling` | from logits to a token |
| `conversation` | the cache that one call hands to the next |
"""

from pytreenet.models._generation.agreement import has_only_our_layers
from pytreenet.models._generation.caches import GetsCachesLate
from pytreenet.models._generation.running import check_eos_token_id, generate

__all__ = ["GetsCachesLate", "check_eos_token_id", "generate", "has_only_our_layers"]
