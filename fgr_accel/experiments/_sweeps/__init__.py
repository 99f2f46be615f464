"""The papers' experiments: sweeps over methods, seeds and domains, with their tables and plots."""
