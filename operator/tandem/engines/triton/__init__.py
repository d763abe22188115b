"""Triton with the TensorRT-LLM back end."""
