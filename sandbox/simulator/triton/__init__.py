"""Triton with the TensorRT-LLM back end, and its OpenAI front end, as their source reads."""
