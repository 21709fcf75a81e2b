"""Schedules, intrinsics and object code for x86-64 and AArch64."""
