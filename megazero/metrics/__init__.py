"""What a run reports: the console, JSON Lines, TensorBoard, W&B, timers and the profiler."""
