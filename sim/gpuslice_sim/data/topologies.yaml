# Link matrices of real hosts, as their operators published them from `nvidia-smi topo -m`.
cube-mesh:  # 8x V100 SXM2, DGX-1 style wiring
  numa: [0, 0, 0, 0, 1, 1, 1, 1]
  links:
    - [X, NV1, NV1, NV2, NV2, SYS, SYS, SYS]
    - [NV1, X, NV2, NV1, SYS, NV2, SYS, SYS]
    - [NV1, NV2, X, NV2, SYS, SYS, NV1, SYS]
    - [NV2, NV1, NV2, X, SYS, SYS, SYS, NV1]
    - [NV2, SYS, SYS, SYS, X, NV1, NV1, NV2]
    - [SYS, NV2, SYS, SYS, NV1, X, NV2, NV1]
    - [SYS, SYS, NV1, SYS, NV1, NV2, X, NV2]
    - [SYS, SYS, SYS, NV1, NV2, NV1, NV2, X]
nvswitch-12:  # DGX A100, NVSwitch
  numa: [3, 3, 1, 1, 7, 7, 5, 5]
  links:
    - [X, NV12, NV12, NV12, NV12, NV12, NV12, NV12]
    - [NV12, X, NV12, NV12, NV12, NV12, NV12, NV12]
    - [NV12, NV12, X, NV12, NV12, NV12, NV12, NV12]
    - [NV12, NV12, NV12, X, NV12, NV12, NV12, NV12]
    - [NV12, NV12, NV12, NV12, X, NV12, NV12, NV12]
    - [NV12, NV12, NV12, NV12, NV12, X, NV12, NV12]
    - [NV12, NV12, NV12, NV12, NV12, NV12, X, NV12]
    - [NV12, NV12, NV12, NV12, NV12, NV12, NV12, X]
nvswitch-18:  # 8-GPU DGX with 18 links per GPU (H100 class)
  numa: [0, 0, 0, 0, 1, 1, 1, 1]
  links:
    - [X, NV18, NV18, NV18, NV18, NV18, NV18, NV18]
    - [NV18, X, NV18, NV18, NV18, NV18, NV18, NV18]
    - [NV18, NV18, X, NV18, NV18, NV18, NV18, NV18]
    - [NV18, NV18, NV18, X, NV18, NV18, NV18, NV18]
    - [NV18, NV18, NV18, NV18, X, NV18, NV18, NV18]
    - [NV18, NV18, NV18, NV18, NV18, X, NV18, NV18]
    - [NV18, NV18, NV18, NV18, NV18, NV18, X, NV18]
    - [NV18, NV18, NV18, NV18, NV18, NV18, NV18, X]
direct-4:  # 4x H100, all-to-all with 6 links per pair
  numa: [3, 1, 7, 5]
  links:
    - [X, NV6, NV6, NV6]
    - [NV6, X, NV6, NV6]
    - [NV6, NV6, X, NV6]
    - [NV6, NV6, NV6, X]
pcie-4:  # 4x L40S, PCIe only, two NUMA nodes
  numa: [0, 0, 1, 1]
  links:
    - [X, NODE, SYS, SYS]
    - [NODE, X, SYS, SYS]
    - [SYS, SYS, X, NODE]
    - [SYS, SYS, NODE, X]
pcie-8:  # 8x RTX 4090, PCIe only
  numa: [0, 0, 0, 0, 1, 1, 1, 1]
  links:
    - [X, SYS, SYS, SYS, SYS, SYS, SYS, SYS]
    - [SYS, X, SYS, SYS, SYS, SYS, SYS, SYS]
    - [SYS, SYS, X, SYS, SYS, SYS, SYS, SYS]
    - [SYS, SYS, SYS, X, SYS, SYS, SYS, SYS]
    - [SYS, SYS, SYS, SYS, X, SYS, SYS, SYS]
    - [SYS, SYS, SYS, SYS, SYS, X, SYS, SYS]
    - [SYS, SYS, SYS, SYS, SYS, SYS, X, SYS]
    - [SYS, SYS, SYS, SYS, SYS, SYS, SYS, X]
bridge-pairs:  # 4 GPUs in two NVLink pairs, one pair per NUMA node
  numa: [0, 0, 1, 1]
  links:
    - [X, NV12, SYS, SYS]
    - [NV12, X, SYS, SYS]
    - [SYS, SYS, X, NV12]
    - [SYS, SYS, NV12, X]
