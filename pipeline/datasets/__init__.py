"""Finding and loading a task's training and test tables."""
