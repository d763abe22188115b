"""`tandem import`: other ways to run an engine, restated as an InferenceService. No I/O."""
