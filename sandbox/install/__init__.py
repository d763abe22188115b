"""Programs and models, installed on first use into a cache outside the checkout."""
