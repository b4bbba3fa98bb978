"""What the passes run on: devices, memory, worker threads, other processes and kernels."""
