from dataclasses import dataclass


@dataclass(kw_only=True)
class KvCacheConfig:
    max_tokens: int = 0
