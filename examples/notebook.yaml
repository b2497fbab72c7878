# gpuslice run -f examples/notebook.yaml -- jupyter lab
memory: 8GiB
cpus: 4
host_memory: 16GiB
time_limit: 8h
tags: {kind: notebook}
