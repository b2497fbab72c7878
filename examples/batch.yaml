# gpuslice acquire -f examples/batch.yaml
# The requests are planned together, and each is granted or not by itself.
requests:
  - {name: small-1, memory: 6GiB, models: [t4]}
  - {name: small-2, memory: 6GiB, models: [t4]}
  - {name: large-1, memory: 9GiB, models: [t4]}
  - {name: large-2, memory: 9GiB, models: [t4]}
