"""What targets share: loop nests, their Python source, the host program and the cache."""
