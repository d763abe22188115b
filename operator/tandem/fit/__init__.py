"""Whether a model fits its GPUs, for `tandem validate --fit`. Only `sources` does I/O."""
