"""Work that is made of many requests. It reaches a model through the manager alone."""
