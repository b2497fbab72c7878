# /etc/gpuslice/placer.yaml, mode 0600. Every setting is in docs/configuration.md.
broker: {address: 127.0.0.1:1883, username: gpuslice, password: CHANGE-ME}
metrics: 127.0.0.1:9411
tokens:
  # Replace the zeros with the output of: printf %s "$TOKEN" | sha256sum
  - {sha256: "0000000000000000000000000000000000000000000000000000000000000000", user: root, role: admin}
