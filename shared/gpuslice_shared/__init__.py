"""Code common to the agent, the placer and the client. Only `v1`, the gRPC stubs, is public."""
