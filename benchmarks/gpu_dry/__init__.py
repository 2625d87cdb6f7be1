"""Run training steps through a CUDA build of torch on a machine with no GPU. docs/gpu.md says what that shows."""
