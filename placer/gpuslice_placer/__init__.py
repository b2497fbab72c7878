"""The placer: a pure engine, with the store, the MQTT link and the gRPC API around it. All of it is private."""
