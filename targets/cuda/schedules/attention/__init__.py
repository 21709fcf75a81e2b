"""The schedule of attention: tiles of keys stream past a block's queries, as in FlashAttention."""
