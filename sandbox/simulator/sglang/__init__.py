"""SGLang, as its 1.0.1 source reads."""
