"""The values that a case and the options both accept. Every pytest run imports this."""

from typing import Literal

Routing = Literal["uniform", "skewed", "same", "overloaded", "skipped", "repeated"]
Cache = Literal["cold", "warm"]
# These are far above any real use. They turn a typing mistake into a message, before anything is allocated.
MAX_TOKENS, MAX_DRAWS, MAX_LAYERS, MAX_SEED = 1 << 20, 1 << 16, 1 << 10, (1 << 63) - 1
MAX_THREADS, MAX_RANKS = 4096, 1 << 10
