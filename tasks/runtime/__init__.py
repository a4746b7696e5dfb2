"""Tasks, executors, devices, threads and progress reporting."""
