"""Says what a job is doing, from what the kernel shows of its processes."""
