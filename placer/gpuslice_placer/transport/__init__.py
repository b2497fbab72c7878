"""The protocols that the placer serves. This layer only translates; every rule about a call is in `api/`.

A transport finds the caller with `Tokens.authenticate`, turns the message into plain values, calls one use case, and
turns the result or the error into its own format. Read `grpc_service.py` first. The HTTP API, in `http_api.py`, calls
that same service.
"""
