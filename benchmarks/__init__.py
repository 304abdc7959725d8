"""A regular package, so that one of the same name in site-packages cannot hide it."""
