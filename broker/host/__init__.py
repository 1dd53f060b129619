"""How much of its host this process may use: the whole machine, or a container's or a Slurm job's allowance."""
