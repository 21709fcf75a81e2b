"""Running artifacts on an NVIDIA GPU, or on the emulator of one."""
