"""The parts of fp8 that need no graph: settings, measurements, scales, tensors and checkpoints."""
