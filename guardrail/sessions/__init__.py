"""A conversation across requests, for every host. Nothing here imports an SDK or calls a provider."""
