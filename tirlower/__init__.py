"""Lowers TVM schedules to race-free Hopper kernels, and explains every barrier."""
