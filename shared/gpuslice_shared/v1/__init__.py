"""The gRPC API, package gpuslice.v1. `make stubs` generates the modules from placer.proto."""
