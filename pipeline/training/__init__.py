"""Training a run's models, in this process or on Ray."""
