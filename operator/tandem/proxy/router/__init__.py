"""The router: chooses a decode and a prefill member for each request, and retries what it safely can."""
