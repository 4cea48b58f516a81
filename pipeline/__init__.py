"""The workflow for any task: from a task and a recipe to a run, its score and its predictor."""
