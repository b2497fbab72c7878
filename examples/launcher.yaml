# gpuslice acquire -f examples/launcher.yaml
# gpuslice show solve --hostfile > hosts
# gpuslice exec solve --member 0 -- mpirun --hostfile hosts ./solve
# Each worker must start in its own slot: have ./solve run `gpuslice exec solve --member N -- ...`, or use its env.
name: solve
together: rack
wait: true
roles:
  launcher: {gpus: 0, cpus: 2, host_memory: 4GiB}
  worker: {members: 3, gpus: 2, cpus: 8, host_memory: 64GiB}
