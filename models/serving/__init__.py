"""Between the callers and a backend: keeping it loaded, admitting requests, and reading their media."""
