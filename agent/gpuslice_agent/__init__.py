"""The agent: discovers one host's GPUs, partitions them as told, and guards the slots. All of it is private."""
