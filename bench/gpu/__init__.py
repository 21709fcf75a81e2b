"""The parts of `gpu_check.py`: its networks, its jobs, and what packs it for another machine."""
