"""NVIDIA GPUs: schedules, intrinsics, and making cubins or code for the emulator."""
