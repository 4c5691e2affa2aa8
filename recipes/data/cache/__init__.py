"""The one cache: arrays under keys, for anything that can be computed again.

Each writer appends checksummed records to pack files of its own. So there is no index to damage,
and it needs neither the file locks of a database nor a file for each value.
"""

from recipes.data.cache.entries import NO_KEY, Entries, Keys, key_of
from recipes.data.cache.folder import CACHE_FOLDER, DEFAULT_CACHE_GB, Cache

__all__ = ["CACHE_FOLDER", "DEFAULT_CACHE_GB", "NO_KEY", "Cache", "Entries", "Keys", "key_of"]
