from gpuslice._cli import main

main()
