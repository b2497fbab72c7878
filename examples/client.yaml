# ~/.config/gpuslice/client.yaml, mode 0600.
placer: 127.0.0.1:7411
token: CHANGE-ME
