"""Guards a host whose own list of messages cannot be changed, by applying the edits to each request.

Nothing here imports an SDK or calls a provider. Start reading at `exchange.py`.
"""
