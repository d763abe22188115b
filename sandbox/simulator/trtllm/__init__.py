"""TensorRT-LLM's `trtllm-serve`, as its source of about 1.2 reads."""
